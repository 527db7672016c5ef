# A target for the code and bus models, made of sections in which faults have known outcomes. Each symbol covers just
# the first instruction of its section. A long pause without memory accesses follows, in which a bus fault ends.

.macro stretch name, first:vararg
    .type \name, @function
\name:
    \first
    .size \name, . - \name
.endm

.macro pause_long
    mov $1000, %ecx
9:  loop 9b
.endm

    .globl _start
_start:
    mov $-1, %rax
    stretch stores, mov %rax, results
    .irp offset, 8, 16, 24
    mov %rax, results + \offset
    .endr
    pause_long

    # These write what is there already, and read the same value each time only to drop it.
    stretch idle_stores, mov %rax, ones
    pause_long
    stretch idle_loads, mov ones, %rdx
    .rept 4
    mov ones, %rdx
    .endr
    pause_long

    stretch loads, mov two, %rdx
    mov three, %rsi
    pause_long
    mov %rdx, results + 32
    mov %rsi, results + 40

    # 100 rounds, each of which adds 1 to three sums and sets their sources afresh.
    xor %ebx, %ebx
    pxor %xmm9, %xmm9
    mov $100, %r12d
1:  call round
    dec %r12d
    jnz 1b
    mov %rbx, %rdi
    movq %xmm9, %rax
    add %rax, %rdi
    add total, %rdi
    sub $300, %rdi

    mov %rdi, %rbx
    mov $1, %eax
    mov $1, %edi
    mov $results, %esi
    mov $48, %edx
    syscall
    # The status is by how much the sums are too large.
    mov %rbx, %rdi
    mov $231, %eax
    syscall

    .type round, @function
round:
    stretch sets, mov $1, %r13d
    movq %r13, %xmm10
    movq $1, step
    stretch adds, add %r13, %rbx
    paddq %xmm10, %xmm9
    mov step, %rax
    clc
    adc %rax, total
    ret
    .size round, adds - round

    .data
    .balign 8
ones:   .quad -1
two:    .quad 0x200000002
three:  .quad 0x300000003
total:  .quad 0
    .type step, @object
step:   .quad 0
    .size step, 8
results: .zero 48
    .section .note.GNU-stack, "", @progbits
