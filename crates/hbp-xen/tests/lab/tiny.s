// A whole PVH guest, as an ELF file that is loaded at 1 MiB. Every vCPU enters long mode, sleeps
// until there are calls to make, and adds up what they return. tiny.rs knows the fixed offsets.

.pushsection .rodata.tiny, "a"
.balign 4096
.globl TINY_GUEST
TINY_GUEST:
.set .Lbase, 0x100000
.set .Lsite, .Lbase + 0x1000
.set .Lroutine, .Lbase + 0x2000
.set .Ltodo, .Lbase + 0x2008
.set .Ldone, .Lbase + 0x2010
.set .Lsum, .Lbase + 0x2018
.set .Lonline, .Lbase + 0x2020
.set .Lroot, .Lbase + 0x3000
.set .Lother_root, .Lbase + 0x6000
.set .Ltrampoline, 0x8000

.macro tiny_msr number, value
    mov $\number, %ecx
    mov $\value, %eax
    xor %edx, %edx
    wrmsr
.endm

.macro tiny_gate vector, handler
    .org .Lidt - TINY_GUEST + 16 * \vector
    .short \handler - TINY_GUEST, 8, 0x8e00, .Lbase >> 16
    .quad 0
.endm

// The file header, one segment, and the note that names the 32-bit entry point.
    .byte 0x7f, 'E', 'L', 'F', 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0
    .short 2, 3
    .long 1, .Lbase, 52, 0, 0
    .short 52, 32, 2, 40, 0, 0
    .long 1, 0, .Lbase, .Lbase, 0x7000, 0x7000, 7, 0x1000
    .long 4, .Lnote - TINY_GUEST, 0, 0, 20, 20, 4, 4
.Lnote:
    .long 4, 4, 18
    .asciz "Xen"
    .long .Lbase + .Lentry - TINY_GUEST

.balign 8
.Lgdt:
    .quad 0, 0x00af9b000000ffff, 0x00cf93000000ffff, 0x00cf9b000000ffff

// The other vCPUs start here, in a copy below 1 MiB.
.code16
.Lreal_mode:
    lgdtl %cs:.Lgdt_pointer - .Lreal_mode
    mov $0x11, %eax
    mov %eax, %cr0
    ljmpl $24, $.Lbase + .Lprotected_mode - TINY_GUEST
.Lgdt_pointer:
    .short 31
    .long .Lbase + .Lgdt - TINY_GUEST

.code32
.Lentry:
    mov $.Lbase + .Lreal_mode - TINY_GUEST, %esi
    mov $.Ltrampoline, %edi
    mov $.Lentry - .Lreal_mode, %ecx
    rep movsb
    lgdt .Lbase + .Lgdt_pointer - TINY_GUEST
.Lprotected_mode:
    mov $16, %eax
    mov %eax, %ds
    mov %eax, %ss
    mov $0x20, %eax
    mov %eax, %cr4
    mov $.Lroot, %eax
    mov %eax, %cr3
    tiny_msr 0xc0000080, 0x100
    mov $0x80000011, %eax
    mov %eax, %cr0
    ljmp $8, $.Lbase + .Llong_mode - TINY_GUEST

.code64
.Llong_mode:
    mov $1, %ebx
    lock xadd %ebx, .Lonline
    imul $0x1000, %ebx, %esp
    add $0x110000, %esp
    lidt .Lidt_pointer(%rip)
    // An x2APIC that ticks every 10 ms. The first vCPU starts the others with it.
    mov $0x1b, %ecx
    rdmsr
    or $0xc00, %eax
    wrmsr
    tiny_msr 0x80f, 0x1ff
    tiny_msr 0x83e, 0xb
    tiny_msr 0x832, 0x20020
    tiny_msr 0x838, 1000000
    test %ebx, %ebx
    jnz .Lsleep
    tiny_msr 0x830, 0xc4500
    tiny_msr 0x830, 0xc4608
.Lsleep:
    sti
    hlt
.Lclaim:
    mov .Ltodo, %eax
    test %eax, %eax
    jz .Lsleep
    lea -1(%rax), %ecx
    lock cmpxchg %ecx, .Ltodo
    jnz .Lclaim
    call *.Lroutine
    lock add %rax, .Lsum
    lock incq .Ldone
    jmp .Lclaim

.Ltick:
    push %rax
    push %rcx
    push %rdx
    tiny_msr 0x80b, 0
    pop %rdx
    pop %rcx
    pop %rax
    iretq

.Lbreakpoint:
    mov $100, %eax
    iretq

.Lidt_pointer:
    .short 16 * 33 - 1
    .quad .Lbase + .Lidt - TINY_GUEST
.balign 16
.Lidt:
    tiny_gate 3, .Lbreakpoint
    tiny_gate 32, .Ltick

.org 0x800 // READ_SITE
    mov .Lsite, %eax
    ret

.org 0x840 // OWN_INT3
    xor %eax, %eax
    int3
    ret

.org 0x880 // SWITCH_ROOTS
    mov $.Lother_root, %eax
    mov %rax, %cr3
    mov $.Lroot, %eax
    mov %rax, %cr3
    mov $1, %eax
    ret

.org 0x8c0 // SWAP_GS
    tiny_msr 0xc0000101, 0x1111
    tiny_msr 0xc0000102, 0x2222
    swapgs
    jmp TINY_GUEST + 0x1000

.org 0x900 // REBOOT
    push $1
    jmp 1f
.org 0x910 // POWER_OFF
    push $0
1:  mov $29, %eax
    mov $2, %edi
    mov %rsp, %rsi
    vmcall

.org 0x940 // REPLACE_FRAME: gives frame 0x1f0 back, asks for it again, and writes 7 to it.
    mov $1, %edi
    call 1f
    mov $6, %edi
    call 1f
    movq $7, 0x1f0000
    ret
1:  push $0x1f0
    mov %rsp, %rax
    push $0x7ff0
    push $0
    push $1
    push %rax
    mov $12, %eax
    mov %rsp, %rsi
    vmcall
    add $40, %rsp
    ret

.org 0x1000 // SITE
    mov $5, %eax
    ret

// Two roots that map the first 2 MiB to themselves.
.org 0x3000
    .quad .Lbase + 0x4023
.org 0x4000
    .quad .Lbase + 0x5023
.org 0x5000
    .quad 0xe3
.org 0x6000
    .quad .Lbase + 0x4023
.org 0x7000
.popsection
