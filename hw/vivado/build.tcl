# From Verilog to a bitstream that meets timing. `make bitstream` runs a copy of this script in a
# folder that also holds block_design.tcl, the Verilog, and settings.tcl, which fills `settings`.

source settings.tcl
source block_design.tcl

proc stage {text} {
    puts "qiattn: $text"
    flush stdout
}

proc complete_run {run} {
    launch_runs $run
    wait_on_run $run
    if {[get_property PROGRESS [get_runs $run]] ne "100%"} {
        error "$run did not finish: [get_property STATUS [get_runs $run]]"
    }
}

# Vivado writes a bitstream whatever the slack. Returns the worst setup and hold slacks.
proc check_timing_met {period_ns summary} {
    set timed_ns [get_property PERIOD [get_clocks clk_fpga_0]]
    if {abs($timed_ns - $period_ns) > 0.01} {
        error "the design was timed at $timed_ns ns, but the board will run it at $period_ns ns"
    }
    set setup [get_property SLACK [get_timing_paths -setup -max_paths 1]]
    set hold [get_property SLACK [get_timing_paths -hold -max_paths 1]]
    if {![string is double -strict $setup] || ![string is double -strict $hold]} {
        error "timing was not analysed: no path has a slack"
    }
    if {$setup < 0} {
        set mhz [expr {int(ceil(1000 / ceil($period_ns - $setup)))}]
        error "timing failed: the setup slack is $setup ns; try MHZ=$mhz"
    }
    if {$hold < 0} {
        error "timing failed: the hold slack is $hold ns"
    }
    # The summary's verdict also covers pulse widths, which no path query shows.
    set channel [open $summary]
    set text [read $channel]
    close $channel
    if {[string first "All user specified timing constraints are met." $text] < 0} {
        error "timing failed: $summary lists a constraint that is not met"
    }
    return [list $setup $hold]
}

proc build {} {
    global settings
    set name $settings(overlay)
    set release [version -short]
    if {![regexp {^\d+} $release year] || $year < 2022} {
        error "Vivado 2022.1 or later is needed, and this is $release"
    }

    stage "block design, in Vivado $release"
    create_project $name project -part $settings(part)
    # A module reference needs the automatic compile order.
    set_property source_mgmt_mode All [current_project]
    add_files -norecurse $settings(sources)
    update_compile_order -fileset sources_1
    create_block_design

    set design [get_files $name.bd]
    # One synthesis run, and not one for each IP: it needs less memory and has one log.
    set_property synth_checkpoint_mode None $design
    generate_target all $design
    add_files -norecurse [make_wrapper -files $design -top]
    set_property top ${name}_wrapper [current_fileset]
    update_compile_order -fileset sources_1

    stage "synthesis"
    complete_run synth_1
    stage "placing and routing"
    complete_run impl_1

    stage "reports and timing"
    open_run impl_1
    report_timing_summary -max_paths 10 -file ${name}_timing.rpt
    report_utilization -file ${name}_utilization.rpt
    report_drc -file ${name}_drc.rpt
    lassign [check_timing_met $settings(period_ns) ${name}_timing.rpt] setup hold

    stage "bitstream"
    write_bitstream -force $name.bit
    file copy -force project/$name.gen/sources_1/bd/$name/hw_handoff/$name.hwh $name.hwh
    # Written last: the caller takes it as the sign that every step above has run.
    set channel [open result.txt w]
    puts $channel "$release $setup $hold"
    close $channel
}

if {[catch build message]} {
    puts $errorInfo
    puts "ERROR: [string trim $message]"
    exit 1
}
