# The block design: DDR -> HP0 -> DMA -> core -> DMA -> HP2 -> DDR, all on one clock.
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
        PCW_USE_S_AXI_HP2 1
        PCW_S_AXI_HP2_DATA_WIDTH 64
        PCW_USE_FABRIC_INTERRUPT 1
        PCW_IRQ_F2P_INTR 1
        PCW_IRQ_F2P_MODE DIRECT
        PCW_EN_CLK0_PORT 1
        PCW_EN_RST0_PORT 1
    }
    configure ps [list \
        PCW_CRYSTAL_PERIPHERAL_FREQMHZ $settings(crystal_mhz) \
        PCW_APU_PERIPHERAL_FREQMHZ 650 \
        PCW_UIPARAM_DDR_FREQ_MHZ 525 \
        PCW_FCLK0_PERIPHERAL_CLKSRC {IO PLL} \
        PCW_FPGA0_PERIPHERAL_FREQMHZ $settings(clock_mhz)]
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
        PCW_FCLK0_PERIPHERAL_DIVISOR1 1]

    foreach {port kind} {
        DDR xilinx.com:interface:ddrx_rtl:1.0
        FIXED_IO xilinx.com:display_processing_system7:fixedio_rtl:1.0
    } {
        create_bd_intf_port -mode Master -vlnv $kind $port
        connect_bd_intf_net [get_bd_intf_ports $port] [get_bd_intf_pins ps/$port]
    }
}

# The processing system speaks AXI3, so even one master and one slave need this between them.
proc add_interconnect {cell master slaves} {
    add_ip axi_interconnect $cell [list NUM_SI 1 NUM_MI [llength $slaves] S00_HAS_REGSLICE 1]
    connect_pins ps/FCLK_CLK0 $cell/ACLK $cell/S00_ACLK
    connect_pins reset/interconnect_aresetn $cell/ARESETN
    connect_pins reset/peripheral_aresetn $cell/S00_ARESETN
    connect_bus $master $cell/S00_AXI
    for {set index 0} {$index < [llength $slaves]} {incr index} {
        set side $cell/[format M%02d $index]
        connect_pins ps/FCLK_CLK0 ${side}_ACLK
        connect_pins reset/peripheral_aresetn ${side}_ARESETN
        connect_bus ${side}_AXI [lindex $slaves $index]
    }
}

proc create_block_design {} {
    global settings
    set core $settings(core_cell)
    set dma $settings(dma_cell)
    set bits $settings(stream_bits)

    create_bd_design $settings(overlay)
    add_processing_system
    add_ip proc_sys_reset reset
    create_bd_cell -type module -reference $settings(module) $core
    # Otherwise Vivado derives these two widths from whatever is connected.
    add_ip axi_dma $dma {
        c_m_axi_s2mm_data_width.VALUE_SRC USER
        c_s_axis_s2mm_tdata_width.VALUE_SRC USER
    }
    configure $dma [list \
        c_include_sg 0 \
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

    connect_pins ps/FCLK_CLK0 ps/M_AXI_GP0_ACLK ps/S_AXI_HP0_ACLK ps/S_AXI_HP2_ACLK \
        reset/slowest_sync_clk $core/aclk \
        $dma/s_axi_lite_aclk $dma/m_axi_mm2s_aclk $dma/m_axi_s2mm_aclk
    connect_pins ps/FCLK_RESET0_N reset/ext_reset_in
    connect_pins reset/peripheral_aresetn $core/aresetn $dma/axi_resetn

    add_interconnect control ps/M_AXI_GP0 [list $core/s_axi $dma/S_AXI_LITE]
    # HP0 and HP1 share a port of the DDR controller; HP2 has another.
    add_interconnect reads $dma/M_AXI_MM2S ps/S_AXI_HP0
    add_interconnect writes $dma/M_AXI_S2MM ps/S_AXI_HP2
    connect_bus $dma/M_AXIS_MM2S $core/s_axis
    connect_bus $core/m_axis $dma/S_AXIS_S2MM

    set lines [dict create send $dma/mm2s_introut receive $dma/s2mm_introut core $core/irq]
    add_ip xlconcat interrupts [list NUM_PORTS [dict size $settings(interrupts)]]
    dict for {line number} $settings(interrupts) {
        # Bit 0 of IRQ_F2P is interrupt 61.
        connect_pins [dict get $lines $line] interrupts/In[expr {$number - 61}]
    }
    connect_pins interrupts/dout ps/IRQ_F2P

    map_segment ps/Data $core/s_axi/reg0 $settings(core_address) $settings(address_range)
    map_segment ps/Data $dma/S_AXI_LITE/Reg $settings(dma_address) $settings(address_range)
    # All 512 MB of DDR: Linux may put a buffer anywhere.
    map_segment $dma/Data_MM2S ps/S_AXI_HP0/HP0_DDR_LOWOCM 0x00000000 0x20000000
    map_segment $dma/Data_S2MM ps/S_AXI_HP2/HP2_DDR_LOWOCM 0x00000000 0x20000000

    validate_bd_design
    save_bd_design
}
