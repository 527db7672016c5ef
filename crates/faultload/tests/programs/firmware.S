@ For QEMU's mps2-an385, a Cortex-M3. Sums a table, prints the sum in hexadecimal, checks a guard word, and says "done".
    .syntax unified
    .thumb

    .macro function name
    .type \name, %function
\name:
    .endm

    .text
    .word 0x20001000, reset
    .rept 14
    .word HardFault_Handler
    .endr

function reset
    ldr r7, =0x40004000         @ The UART.
    movs r0, #16
    str r0, [r7, #16]
    movs r0, #1
    str r0, [r7, #8]
    ldr r1, =table              @ Each entry is 1.
    movs r2, #16
1:  stmia r1!, {r0}
    subs r2, #1
    bne 1b
    ldr r1, =guard
    str r2, [r1]
    bl main
2:  wfi
    b 2b

function main
    push {lr}
    bl sum
    movs r4, r0
    movs r5, #8
1:  ror r4, r4, #28
    and r0, r4, #15
    adr r1, digits
    ldrb r0, [r1, r0]
    str r0, [r7]
    subs r5, #1
    bne 1b
    ldr r1, =guard
    ldr r1, [r1]
    adr r0, done
    cbz r1, 2f
    adr r0, error
2:  ldrb r1, [r0], #1
    cbz r1, 3f
    str r1, [r7]
    b 2b
3:  pop {pc}
    .size main, . - main

function sum
    ldr r1, =table
    movs r0, #0
    movs r2, #16
1:  ldr r3, [r1], #4
    adds r0, r3
    subs r2, #1
    bne 1b
    bx lr
    .size sum, . - sum

function HardFault_Handler
    b .
    .size HardFault_Handler, . - HardFault_Handler

    .balign 4
digits: .ascii "0123456789abcdef"
done:   .asciz "\ndone\n"
    .balign 4
error:  .asciz "\nERROR: the guard has changed\n"

    .macro object name, size
    .type \name, %object
    .size \name, \size
\name: .space \size
    .endm

    .bss
object table, 64
object guard, 4
object unused, 64
