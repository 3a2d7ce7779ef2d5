/* The image sits low in DDR. The runner defines `requests` and `answers`, further up. */
ENTRY(_start)

SECTIONS
{
    . = 0x100000;
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) }
    .ARM.exidx : { *(.ARM.exidx*) }
    . = ALIGN(0x1000);
    .data : { *(.data*) }
    .bss : {
        *(.bss*) *(COMMON)
        . = ALIGN(8) + 0x1000;
        stack_top = .;
    }
}
