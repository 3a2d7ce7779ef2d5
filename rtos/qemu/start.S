/* Start-up for QEMU's Zynq, which loads the image and clears its memory. */
    .syntax unified
    .arm

    .section .vectors, "ax"
    .global _start
_start:
    b       reset
    .rept   7
    b       trapped
    .endr

reset:
    ldr     r0, =_start
    mcr     p15, 0, r0, c12, c0, 0      /* VBAR */
    ldr     sp, =stack_top
    b       main

trapped:
    ldr     sp, =stack_top
    b       crashed

    .text
/* uint32_t semihost(uint32_t operation, uintptr_t argument) */
    .global semihost
    .type   semihost, %function
semihost:
    svc     0x123456
    bx      lr

/* void spin(uint32_t instructions): runs that many, two at a time. */
    .global spin
    .type   spin, %function
spin:
    subs    r0, r0, #2
    bhi     spin
    bx      lr

    .section .note.GNU-stack, "", %progbits
