// Hides AVX-512, VNNI and AMX from every library of a process, so that a newer Intel processor runs their AVX2 code.
// Linux, with cpuid_fault among the processor's flags. docs/performance.md has the commands.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

typedef int set_action(int, const struct sigaction *, struct sigaction *);

static void answer(int signal, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const unsigned char *instruction = (void *)registers[REG_RIP];
    if (instruction[0] != 0x0f || instruction[1] != 0xa2) abort();  // not cpuid, so a real fault
    unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], a, b, c, d;
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 1);
    __cpuid_count(leaf, subleaf, a, b, c, d);
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
    if (leaf == 7 && subleaf == 0) b &= ~0xdc230000u, c &= ~0x5842u, d &= ~0x03c0010cu;
    if (leaf == 7 && subleaf == 1) a &= ~0x30u, d = 0;
    registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

static int really_set(int signal, const struct sigaction *action, struct sigaction *old) {
    return ((set_action *)dlsym(RTLD_NEXT, "sigaction"))(signal, action, old);
}

// Ray and Python would put their crash handlers in the place of ours.
int sigaction(int signal, const struct sigaction *action, struct sigaction *old) {
    return really_set(signal, signal == SIGSEGV ? NULL : action, old);
}

__attribute__((constructor)) static void start(void) {
    struct sigaction action = {.sa_sigaction = answer, .sa_flags = SA_SIGINFO};
    if (really_set(SIGSEGV, &action, NULL) || syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0)) abort();
}
