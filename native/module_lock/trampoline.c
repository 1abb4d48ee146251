/* The code between a caller and a locked function, whose signature is unknown.

   The function must find its registers, and any number of arguments on the stack, as the caller left them. So the
   trampoline has no frame during the call. The return address waits in a `struct call`, to which a callee-saved
   register points, and the unwind tables say so.

   An unwinder tells frames apart by their stack pointers, and the trampoline's is the same as its caller's. So the
   tables lead through a made-up frame, `trampoline_unwinding`, with a stack pointer of its own. That frame has the
   personality routine, which frees the lock when an exception passes. */
#include "module_lock.h"

#ifndef NO_TRAMPOLINE
_Static_assert(offsetof(struct function, target) == 8 && offsetof(struct function, library) == 16, "");
_Static_assert(offsetof(struct call, saved_register) == 8 && offsetof(struct call, unwind_address) == 16, "");

bool has_wide_vectors;

#define BEGIN(name) ".globl " #name "\n.hidden " #name "\n.type " #name ", %function\n" #name ":\n"
#define END(name) ".size " #name ", . - " #name "\n"
/* DW_CFA_expression: the register's value is stored at DW_OP_breg<base> + offset. */
#define STORED_AT(reg, base, offset) ".cfi_escape 0x10, " #reg ", 2, 0x70 + " #base ", " #offset "\n"
/* DW_CFA_val_expression: the caller's stack pointer is 8 below the frame's address. LLVM has no DW_CFA_val_offset. */
#define REAL_STACK_POINTER(reg) ".cfi_escape 0x16, " #reg ", 2, 0x38, 0x1c\n"
#endif

#if defined(NO_TRAMPOLINE)
#elif defined(__x86_64__)

/* clang-format off */
#define MOVE_ARGUMENTS(move) \
    move("mov", rdi, 0) move("mov", rsi, 8) move("mov", rdx, 16) move("mov", rcx, 24) move("mov", r8, 32) \
    move("mov", r9, 40) move("mov", rax, 48) move("mov", r11, 56) \
    move("movups", xmm0, 64) move("movups", xmm1, 80) move("movups", xmm2, 96) move("movups", xmm3, 112) \
    move("movups", xmm4, 128) move("movups", xmm5, 144) move("movups", xmm6, 160) move("movups", xmm7, 176)
#define MOVE_RESULTS(move) move("mov", rax, 0) move("mov", rdx, 8) move("movups", xmm0, 16) move("movups", xmm1, 32)
#define SAVE(instruction, reg, offset) instruction " %" #reg ", " #offset "(%rsp)\n"
#define LOAD(instruction, reg, offset) instruction " " #offset "(%rsp), %" #reg "\n"
/* The xmm, ymm and zmm registers 0 to 15. The slow path calls libc, which clears their upper parts. */
#define VECTORS(instruction) \
    "cmpb $0, has_wide_vectors(%rip)\n je 9f\n mov $0x46, %eax\n xor %edx, %edx\n" instruction " (%rsp)\n 9:\n"

__asm__(
    ".pushsection .text\n .p2align 4\n"
    BEGIN(trampoline) /* r11 is the function */
    ".cfi_startproc\n endbr64\n"
    /* The library's own calls go straight on. */
    "mov (%rsp), %r10\n sub 16(%r11), %r10\n cmp 24(%r11), %r10\n jae 1f\n"
    "0: jmp *8(%r11)\n"
    "1: push %rbp\n .cfi_def_cfa_offset 16\n .cfi_offset %rbp, -16\n mov %rsp, %rbp\n .cfi_def_cfa_register %rbp\n"
    "sub $192, %rsp\n" MOVE_ARGUMENTS(SAVE)
    "mov %r11, %rdi\n lea 16(%rbp), %rsi\n mov %rsp, %rdx\n mov 8(%rbp), %rcx\n call enter\n"
    "mov %rax, %r10\n cmp $1, %rax\n jne 2f\n"
    "sub $2752, %rsp\n and $-64, %rsp\n"
    "lea 512(%rsp), %rdi\n xor %eax, %eax\n mov $8, %ecx\n rep stosq\n" /* xrstor wants a clean header */
    VECTORS("xsave")
    "mov 56-192(%rbp), %rdi\n lea 16(%rbp), %rsi\n call enter_slowly\n mov %rax, %r10\n"
    VECTORS("xrstor")
    "lea -192(%rbp), %rsp\n"
    "2:" MOVE_ARGUMENTS(LOAD)
    "leave\n .cfi_def_cfa %rsp, 8\n .cfi_restore %rbp\n"
    "test %r10, %r10\n jz 0b\n"
    "mov %rbx, 8(%r10)\n mov %r10, %rbx\n" STORED_AT(3, 3, 8)
    "popq (%rbx)\n .cfi_def_cfa_offset 4\n .cfi_restore %rbx\n" STORED_AT(16, 3, 16)
    "call *8(%r11)\n"
    "pushq (%rbx)\n .cfi_def_cfa_offset 8\n .cfi_offset %rip, -8\n" STORED_AT(3, 3, 8)
    "mov %rbx, %rdi\n mov 8(%rbx), %rbx\n .cfi_restore %rbx\n"
    "sub $56, %rsp\n .cfi_def_cfa_offset 64\n" MOVE_RESULTS(SAVE)
    "mov %rsp, %rsi\n call leave_library\n"
    MOVE_RESULTS(LOAD) "add $56, %rsp\n .cfi_def_cfa_offset 8\n"
    "ret\n .cfi_endproc\n"
    END(trampoline)

    ".cfi_startproc\n .cfi_personality 0x1b, leave_by_exception\n"
    ".cfi_def_cfa_offset 4\n" REAL_STACK_POINTER(7) STORED_AT(16, 3, 0) STORED_AT(3, 3, 8)
    "nop\n" BEGIN(trampoline_unwinding) "ud2\n .cfi_endproc\n"
    ".popsection\n");
/* clang-format on */

void write_stub(void *stub, const struct function *function) {
    /* endbr64; lea function(%rip), %r11; jmp *(%r11) */
    unsigned char code[STUB_BYTES] = {0xf3, 0x0f, 0x1e, 0xfa, 0x4c, 0x8d, 0x1d, 0, 0, 0, 0, 0x41, 0xff, 0x23};
    int32_t distance = (uintptr_t)function - ((uintptr_t)stub + 11);
    memcpy(code + 7, &distance, sizeof distance);
    memcpy(stub, code, sizeof code);
    has_wide_vectors = __builtin_cpu_supports("avx");
}

#else

/* clang-format off */
#define MOVE_ARGUMENTS(move) \
    move " x0, x1, [sp, #16]\n" move " x2, x3, [sp, #32]\n" move " x4, x5, [sp, #48]\n" move " x6, x7, [sp, #64]\n" \
    move " x8, x16, [sp, #80]\n" \
    move " q0, q1, [sp, #96]\n" move " q2, q3, [sp, #128]\n" move " q4, q5, [sp, #160]\n" move " q6, q7, [sp, #192]\n"
#define OPEN_FRAME \
    "stp x29, x30, [sp, #-224]!\n .cfi_def_cfa_offset 224\n .cfi_offset 29, -224\n .cfi_offset 30, -216\n" \
    "mov x29, sp\n" MOVE_ARGUMENTS("stp")
#define CLOSE_FRAME \
    MOVE_ARGUMENTS("ldp") "ldp x29, x30, [sp], #224\n .cfi_def_cfa_offset 0\n .cfi_restore 29\n .cfi_restore 30\n"

__asm__(
    ".pushsection .text\n .p2align 4\n"
    BEGIN(trampoline) /* x16 is the function */
    ".cfi_startproc\n hint #34\n" /* bti c */
    /* The library's own calls go straight on. */
    "ldp x17, x9, [x16, #16]\n sub x17, x30, x17\n cmp x17, x9\n b.hs 1f\n"
    "0: ldr x17, [x16, #8]\n br x17\n"
    "1:" OPEN_FRAME
    "mov x0, x16\n add x1, sp, #224\n add x2, sp, #16\n mov x3, x30\n bl enter\n"
    "cmp x0, #1\n b.ne 2f\n"
    "ldr x0, [sp, #88]\n add x1, sp, #224\n bl enter_slowly\n"
    "2: mov x9, x0\n" CLOSE_FRAME
    "cbz x9, 0b\n"
    "stp x30, x19, [x9]\n ldr x17, [x16, #8]\n mov x19, x9\n .cfi_def_cfa_offset 4\n" STORED_AT(30, 19, 16)
    "blr x17\n"
    "mov x9, x19\n ldp x30, x19, [x9]\n .cfi_def_cfa_offset 0\n .cfi_restore 30\n"
    OPEN_FRAME /* A result comes in the registers that arguments come in. */
    "mov x0, x9\n add x1, sp, #16\n bl leave_library\n"
    CLOSE_FRAME
    "ret\n .cfi_endproc\n"
    END(trampoline)

    ".cfi_startproc\n .cfi_personality 0x1b, leave_by_exception\n"
    ".cfi_def_cfa_offset 4\n" REAL_STACK_POINTER(31) STORED_AT(30, 19, 0) STORED_AT(19, 19, 8)
    "nop\n" BEGIN(trampoline_unwinding) "brk #0\n .cfi_endproc\n"
    ".popsection\n");
/* clang-format on */

void write_stub(void *stub, const struct function *function) {
    uint32_t pages = ((uintptr_t)function >> 12) - ((uintptr_t)stub >> 12), rest = (uintptr_t)function & 0xfff;
    /* adrp x16, function; add x16, x16, rest; ldr x17, [x16]; br x17 */
    uint32_t code[] = {0x90000010 | (pages & 3) << 29 | (pages >> 2 & 0x7ffff) << 5, 0x91000210 | rest << 10,
                       0xf9400211, 0xd61f0220};
    memcpy(stub, code, sizeof code);
}

#endif
