# C simulation, synthesis and export with Vitis HLS. Run it from the folder that holds the
# generated headers and vectors, as the Makefile does.

set sources [file dirname [file normalize [info script]]]
set here [pwd]
set flags "-std=c++14 -I$sources -I$here"

open_project -reset project
set_top qiattn_top
add_files $sources/qiattn_top.cpp -cflags $flags
add_files -tb $sources/testbench.cpp -cflags $flags

open_solution -reset solution -flow_target vivado
set_part xc7z020clg400-1
create_clock -period $::env(QIATTN_MHZ)MHz

csim_design -argv "$here/requests.bin $here/replies.bin"
csynth_design
export_design -format ip_catalog -output $here/qiattn_top.zip
exit
