# Stands in for `vivado -mode batch -source SCRIPT`: runs the script, and records each Vivado
# command as a line of tab-separated words in calls.tsv. Any other command is an error.
# Variables named STAND_IN_* in the environment say how the pretended build goes.

set calls [open calls.tsv w]
fconfigure $calls -buffering line

proc option {name default} {
    if {[info exists ::env(STAND_IN_$name)]} {return $::env(STAND_IN_$name)}
    return $default
}

proc write {path text} {
    file mkdir [file dirname $path]
    set channel [open $path w]
    puts $channel $text
    close $channel
}

proc after_flag {words flag} {lindex $words [expr {[lsearch -exact $words $flag] + 1}]}

proc recorded {name {body {}}} {
    proc $name args "puts \$::calls \[join \[list $name {*}\$args\] \\t\]\n$body"
}

foreach name {
    update_compile_order create_bd_cell create_bd_intf_port connect_bd_net connect_bd_intf_net
    validate_bd_design save_bd_design launch_runs open_run
} {recorded $name}
foreach name {
    get_bd_cells get_bd_pins get_bd_intf_pins get_bd_intf_ports get_bd_addr_spaces get_bd_addr_segs
    get_files get_runs get_clocks get_timing_paths current_project current_fileset
} {proc $name args {lindex $args 0}}

proc version {flag} {option VERSION 2024.1}

recorded create_project {
    if {![regexp {^[A-Za-z0-9_/.-]+$} [pwd]]} {error "illegal character in [pwd]"}
    set ::generated [lindex $args 1]/[lindex $args 0].gen/sources_1/bd
}
recorded create_bd_design {set ::design [lindex $args 0]}
recorded add_files {
    foreach path [lindex $args end] {
        if {![file exists $path]} {error "$path does not exist"}
    }
}
recorded make_wrapper {
    set path $::generated/$::design/hdl/${::design}_wrapper.v
    write $path ""
    return $path
}
recorded set_property {
    if {[lindex $args 0] ne "-dict"} return
    foreach {name value} [lindex $args 1] {
        if {$name ne "CONFIG.[option IGNORE {}]"} {
            dict set ::config [lindex $args 2] [string range $name 7 end] $value
        }
    }
}
recorded assign_bd_address {
    set cell [lindex [split [lindex $args end-1] /] 0]
    append ::segments "<MEMRANGE INSTANCE='$cell' BASEVALUE='[after_flag $args -offset]'/>"
}
recorded generate_target {
    set xml "<EDKSYSTEM><MODULES>"
    dict for {cell values} $::config {
        append xml "<MODULE INSTANCE='$cell'><PARAMETERS>"
        dict for {name value} $values {append xml "<PARAMETER NAME='$name' VALUE='$value'/>"}
        append xml "</PARAMETERS>"
        if {$cell eq "ps"} {append xml "<MEMORYMAP>$::segments</MEMORYMAP>"}
        append xml "</MODULE>"
    }
    write $::generated/$::design/hw_handoff/$::design.hwh "$xml</MODULES></EDKSYSTEM>"
}
recorded wait_on_run {
    if {[option QUIT {}] eq $args} {exit 0}
    if {[option HANG {}] eq $args} {
        write run.pid [exec sleep 60 &]
        puts "qiattn: hanging"
        flush stdout
        after 60000
    }
}
proc get_property {name object} {
    switch -- "$name $object" {
        "PROGRESS synth_1" - "PROGRESS impl_1" {
            expr {[option FAIL {}] eq $object ? "0%" : "100%"}
        }
        "STATUS synth_1" - "STATUS impl_1" {return "ERROR"}
        "SLACK -setup" {option SETUP 0.412}
        "SLACK -hold" {option HOLD 0.021}
        "PERIOD clk_fpga_0" {
            dict with ::config ps {}
            set pll [expr {$PCW_CRYSTAL_PERIPHERAL_FREQMHZ * $PCW_IOPLL_CTRL_FBDIV}]
            set divisor [expr {$PCW_FCLK0_PERIPHERAL_DIVISOR0 * $PCW_FCLK0_PERIPHERAL_DIVISOR1}]
            option PERIOD [expr {1000.0 * $divisor / $pll}]
        }
        default {error "no property $name of $object"}
    }
}
recorded report_timing_summary {
    write [after_flag $args -file] \
        [option VERDICT "All user specified timing constraints are met."]
}
foreach name {report_utilization report_drc write_bitstream} {
    recorded $name {write [lindex $args end] "from the stand-in"}
}

source [after_flag $argv -source]
