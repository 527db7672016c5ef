# A target of 8,012 instructions, simple enough to calculate the outcome of every fault. Comments give running counts.
        .globl  _start
_start: mov     $1000, %ecx             # 1
1:      dec     %ecx
        jnz     1b                      # 2,001
        mov     $1, %eax
        mov     $1, %edi
        lea     table(%rip), %rsi
        mov     $64, %edx
        syscall                         # 2,006: a quarter of the table has been written out
        mov     $2997, %ecx
2:      dec     %ecx
        jnz     2b                      # 8,001

        .type   relay, @function
relay:  mov     %r12, %r13              # Only the low 16 bits of each register get to the output.
        mov     %r13d, %r14d            # 8,003
        .size   relay, . - relay

        mov     %r14w, (%rsi)
        mov     $1, %eax
        mov     $2, %edx
        syscall
        nop
        nop
        mov     $231, %eax
        xor     %edi, %edi
        syscall                         # 8,012

        .data
        .type   table, @object
table:  .fill   256, 1, 0x55
        .size   table, 256
        .section .note.GNU-stack, "", @progbits
