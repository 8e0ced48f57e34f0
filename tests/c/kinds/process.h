/* What a process has taken from the kernel, and what the kernel refuses it. */
#pragma once
#include "cases.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

/* The first number in a file that follows `label` at the start of a line. */
static inline long number_in(const char *path, const char *label)
{
	FILE *file = MADE(fopen(path, "r"));
	char line[512];
	do
		CHECK(fgets(line, sizeof line, file), "%s has no %s", path, label);
	while (strncmp(line, label, strlen(label)));
	fclose(file);
	return atol(line + strlen(label));
}

static inline long status_of(const char *label)
{
	return number_in("/proc/self/status", label);
}

/* Makes a system call fail from now on: always, or if `second` is not 0 and is its second argument. */
static inline void refuse(unsigned call, unsigned second, int error)
{
	struct sock_filter steps[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 3),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[1])),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, second, 0, !!second),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, (&(struct sock_fprog){ COUNT(steps), steps })));
}

/* Takes away PROCMAP_QUERY, which came with Linux 6.11. */
static inline void use_old_kernel(void)
{
	refuse(SYS_ioctl, 0xc0686611, ENOTTY);
}

/* Pages that have never been touched. `flags` has MAP_PRIVATE or MAP_SHARED. */
static inline uint8_t *sparse(void *addr, size_t len, int flags)
{
	void *mem = mmap(addr, len, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	CHECK(mem != MAP_FAILED, "mmap: %s", strerror(errno));
	return mem;
}
