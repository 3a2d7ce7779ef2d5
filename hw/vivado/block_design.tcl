# The block design: the core and the engine, each behind a DMA. docs/bitstream.md draws it.
# Every connection is spelled out, since what Vivado's automation inserts varies by release.

proc configure {cell values} {
    set properties {}
    foreach {name value} $values {
        lappend properties CONFIG.$name $value
    }
    set_property -dict $properties [get_bd_cells $cell]
}

# With no version in the name, each release supplies its own.
proc add_ip {ip cell {values {}}} {
    create_bd_cell -type ip -vlnv xilinx.com:ip:$ip $cell
    if {[llength $values]} {
        configure $cell $values
    }
}

proc connect_bus {master slave} {
    connect_bd_intf_net [get_bd_intf_pins $master] [get_bd_intf_pins $slave]
}

proc connect_pins {driver args} {
    foreach load $args {
        connect_bd_net [get_bd_pins $driver] [get_bd_pins $load]
    }
}

proc map_segment {space segment offset range} {
    assign_bd_address -offset $offset -range $range \
        -target_address_space [get_bd_addr_spaces $space] [get_bd_addr_segs $segment] -force
}

proc add_processing_system {} {
    global settings
    # The boot loader sets DDR up, not the overlay: here the part only sizes the address map.
    add_ip processing_system7 ps {
        PCW_PRESET_BANK0_VOLTAGE {LVCMOS 3.3V}
        PCW_PRESET_BANK1_VOLTAGE {LVCMOS 1.8V}
        PCW_UIPARAM_DDR_PARTNO {MT41J256M16 RE-125}
        PCW_UIPARAM_DDR_BUS_WIDTH {16 Bit}
        PCW_UIPARAM_DDR_BOARD_DELAY0 0.223
        PCW_UIPARAM_DDR_BOARD_DELAY1 0.212
        PCW_UIPARAM_DDR_BOARD_DELAY2 0.085
        PCW_UIPARAM_DDR_BOARD_DELAY3 0.092
        PCW_UIPARAM_DDR_DQS_TO_CLK_DELAY_0 0.040
        PCW_UIPARAM_DDR_DQS_TO_CLK_DELAY_1 0.058
        PCW_UIPARAM_DDR_DQS_TO_CLK_DELAY_2 0.000
        PCW_UIPARAM_DDR_DQS_TO_CLK_DELAY_3 0.000
        PCW_USE_M_AXI_GP0 1
        PCW_USE_S_AXI_HP0 1
        PCW_S_AXI_HP0_DATA_WIDTH 64
        PCW_USE_S_AXI_HP1 1
        PCW_S_AXI_HP1_DATA_WIDTH 64
        PCW_USE_S_AXI_HP2 1
        PCW_S_AXI_HP2_DATA_WIDTH 64
        PCW_USE_S_AXI_HP3 1
        PCW_S_AXI_HP3_DATA_WIDTH 64
        PCW_USE_FABRIC_INTERRUPT 1
        PCW_IRQ_F2P_INTR 1
        PCW_IRQ_F2P_MODE DIRECT
        PCW_EN_CLK0_PORT 1
        PCW_EN_CLK1_PORT 1
        PCW_EN_RST0_PORT 1
    }
    configure ps [list \
        PCW_CRYSTAL_PERIPHERAL_FREQMHZ $settings(crystal_mhz) \
        PCW_APU_PERIPHERAL_FREQMHZ 650 \
        PCW_UIPARAM_DDR_FREQ_MHZ 525 \
        PCW_FCLK0_PERIPHERAL_CLKSRC {IO PLL} \
        PCW_FPGA0_PERIPHERAL_FREQMHZ $settings(clock_mhz) \
        PCW_FCLK1_PERIPHERAL_CLKSRC {IO PLL} \
        PCW_FPGA1_PERIPHERAL_FREQMHZ $settings(control_mhz)]
    # Left alone, Vivado retunes a PLL to suit the clock. The board's PLLs are set at boot and PYNQ
    # loads only the divisors, so the board would then run at another speed than was timed.
    configure ps {PCW_OVERRIDE_BASIC_CLOCK 1}
    configure ps [list \
        PCW_ARMPLL_CTRL_FBDIV 26 \
        PCW_CPU_PERIPHERAL_DIVISOR0 2 \
        PCW_DDRPLL_CTRL_FBDIV 21 \
        PCW_DDR_PERIPHERAL_DIVISOR0 2 \
        PCW_DCI_PERIPHERAL_DIVISOR0 52 \
        PCW_DCI_PERIPHERAL_DIVISOR1 2 \
        PCW_IOPLL_CTRL_FBDIV $settings(io_pll_multiplier) \
        PCW_PCAP_PERIPHERAL_DIVISOR0 5 \
        PCW_FCLK0_PERIPHERAL_DIVISOR0 $settings(divisor) \
        PCW_FCLK0_PERIPHERAL_DIVISOR1 1 \
        PCW_FCLK1_PERIPHERAL_DIVISOR0 $settings(control_divisor) \
        PCW_FCLK1_PERIPHERAL_DIVISOR1 1]

    foreach {port kind} {
        DDR xilinx.com:interface:ddrx_rtl:1.0
        FIXED_IO xilinx.com:display_processing_system7:fixedio_rtl:1.0
    } {
        create_bd_intf_port -mode Master -vlnv $kind $port
        connect_bd_intf_net [get_bd_intf_ports $port] [get_bd_intf_pins ps/$port]
    }
}

# Joins masters to slaves, and converts AXI4 to the processing system's AXI3. A slave that is listed
# in `slow` is on the control clock.
proc add_interconnect {cell masters slaves {slow {}}} {
    add_ip axi_interconnect $cell [list NUM_SI [llength $masters] NUM_MI [llength $slaves]]
    connect_pins ps/FCLK_CLK0 $cell/ACLK
    connect_pins reset/interconnect_aresetn $cell/ARESETN
    set index -1
    foreach master $masters {
        set side [format S%02d [incr index]]
        configure $cell [list ${side}_HAS_REGSLICE 1]
        connect_pins ps/FCLK_CLK0 $cell/${side}_ACLK
        connect_pins reset/peripheral_aresetn $cell/${side}_ARESETN
        connect_bus $master $cell/${side}_AXI
    }
    set index -1
    foreach slave $slaves {
        set side $cell/[format M%02d [incr index]]
        set is_slow [expr {$slave in $slow}]
        connect_pins ps/FCLK_CLK$is_slow ${side}_ACLK
        connect_pins [lindex {reset control_reset} $is_slow]/peripheral_aresetn ${side}_ARESETN
        connect_bus ${side}_AXI $slave
    }
}

proc add_dma {dma} {
    global settings
    set bits $settings(stream_bits)
    # Otherwise Vivado derives these two widths from whatever is connected.
    add_ip axi_dma $dma {
        c_m_axi_s2mm_data_width.VALUE_SRC USER
        c_s_axis_s2mm_tdata_width.VALUE_SRC USER
    }
    configure $dma [list \
        c_include_sg 1 \
        c_sg_include_stscntrl_strm 0 \
        c_sg_length_width $settings(dma_length_bits) \
        c_include_mm2s 1 \
        c_include_mm2s_dre 0 \
        c_m_axi_mm2s_data_width $bits \
        c_m_axis_mm2s_tdata_width $bits \
        c_include_s2mm 1 \
        c_include_s2mm_dre 0 \
        c_m_axi_s2mm_data_width $bits \
        c_s_axis_s2mm_tdata_width $bits]
    # After the widths, on which the allowed burst sizes depend. The longest bursts pay the
    # DMA's overhead least often; the interconnects cut them into AXI3's 16 beats.
    configure $dma {c_mm2s_burst_size 256 c_s2mm_burst_size 256}
    connect_pins ps/FCLK_CLK0 $dma/m_axi_sg_aclk $dma/m_axi_mm2s_aclk $dma/m_axi_s2mm_aclk
    connect_pins ps/FCLK_CLK1 $dma/s_axi_lite_aclk
    connect_pins control_reset/peripheral_aresetn $dma/axi_resetn
}

# The DMA resets it. Otherwise half a beat could outlast a reset, and shift every later packet.
proc add_width_converter {cell from from_bits to to_bits reset} {
    add_ip axis_dwidth_converter $cell [list \
        S_TDATA_NUM_BYTES [expr {$from_bits / 8}] M_TDATA_NUM_BYTES [expr {$to_bits / 8}]]
    connect_pins ps/FCLK_CLK0 $cell/aclk
    connect_pins $reset $cell/aresetn
    connect_bus $from $cell/S_AXIS
    connect_bus $cell/M_AXIS $to
}

proc add_interrupts {lines} {
    global settings
    # Bit 0 of IRQ_F2P is interrupt 61.
    set count [expr {[tcl::mathfunc::max {*}[dict values $settings(interrupts)]] - 60}]
    add_ip xlconcat interrupts [list NUM_PORTS $count]
    add_ip xlconstant quiet {CONST_VAL 0}
    set drivers [lrepeat $count quiet/dout]
    dict for {line number} $settings(interrupts) {
        lset drivers [expr {$number - 61}] [dict get $lines $line]
    }
    for {set index 0} {$index < $count} {incr index} {
        connect_pins [lindex $drivers $index] interrupts/In$index
    }
    connect_pins interrupts/dout ps/IRQ_F2P
}

# All 512 MB of DDR: Linux may put a buffer anywhere.
proc map_memory {space port} {
    map_segment $space ps/S_AXI_$port/${port}_DDR_LOWOCM 0x00000000 0x20000000
}

proc create_block_design {} {
    global settings
    set core $settings(core_cell)
    set engine $settings(engine_cell)
    set core_dma $settings(core_dma_cell)
    set engine_dma $settings(engine_dma_cell)
    set narrow $settings(stream_bits)
    set wide $settings(engine_stream_bits)

    create_bd_design $settings(overlay)
    add_processing_system
    foreach {cell clock} {reset FCLK_CLK0 control_reset FCLK_CLK1} {
        add_ip proc_sys_reset $cell
        connect_pins ps/$clock $cell/slowest_sync_clk
        connect_pins ps/FCLK_RESET0_N $cell/ext_reset_in
    }
    create_bd_cell -type module -reference $settings(core_module) $core
    create_bd_cell -type module -reference $settings(engine_module) $engine
    add_dma $core_dma
    add_dma $engine_dma
    connect_pins ps/FCLK_CLK0 $core/aclk $engine/aclk ps/M_AXI_GP0_ACLK \
        ps/S_AXI_HP0_ACLK ps/S_AXI_HP1_ACLK ps/S_AXI_HP2_ACLK ps/S_AXI_HP3_ACLK
    connect_pins reset/peripheral_aresetn $core/aresetn $engine/aresetn

    set dma_registers [list $core_dma/S_AXI_LITE $engine_dma/S_AXI_LITE]
    add_interconnect control ps/M_AXI_GP0 \
        [list $core/s_axi $engine/s_axi {*}$dma_registers] $dma_registers
    # HP0 and HP1 share a port of the DDR controller, and HP2 and HP3 share another. The engine
    # speaks AXI3, so nothing comes between it and its two, to add to its latency.
    connect_bus $engine/m_axi0 ps/S_AXI_HP0
    connect_bus $engine/m_axi1 ps/S_AXI_HP2
    add_interconnect reads [list $core_dma/M_AXI_MM2S $engine_dma/M_AXI_MM2S] ps/S_AXI_HP1
    add_interconnect writes [list $core_dma/M_AXI_S2MM $engine_dma/M_AXI_S2MM \
        $core_dma/M_AXI_SG $engine_dma/M_AXI_SG] ps/S_AXI_HP3

    connect_bus $core_dma/M_AXIS_MM2S $core/s_axis
    connect_bus $core/m_axis $core_dma/S_AXIS_S2MM
    add_width_converter widen $engine_dma/M_AXIS_MM2S $narrow $engine/s_axis $wide \
        $engine_dma/mm2s_prmry_reset_out_n
    add_width_converter narrow $engine/m_axis $wide $engine_dma/S_AXIS_S2MM $narrow \
        $engine_dma/s2mm_prmry_reset_out_n

    add_interrupts [dict create \
        send $core_dma/mm2s_introut receive $core_dma/s2mm_introut core $core/irq \
        engine_send $engine_dma/mm2s_introut engine_receive $engine_dma/s2mm_introut \
        engine $engine/irq]

    foreach {role segment} {
        core s_axi/reg0 engine s_axi/reg0 core_dma S_AXI_LITE/Reg engine_dma S_AXI_LITE/Reg
    } {
        map_segment ps/Data $settings(${role}_cell)/$segment \
            $settings(${role}_address) $settings(address_range)
    }
    map_memory $engine/m_axi0 HP0
    map_memory $engine/m_axi1 HP2
    foreach dma [list $core_dma $engine_dma] {
        map_memory $dma/Data_MM2S HP1
        map_memory $dma/Data_S2MM HP3
        map_memory $dma/Data_SG HP3
    }

    validate_bd_design
    save_bd_design
}
