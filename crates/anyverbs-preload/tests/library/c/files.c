/* Uses the file functions on soft0's paths and on others, at awkward moments too. */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "verbs.h"

#define DEVICE "/sys/class/infiniband/soft0"

static void check_node(void) {
    struct stat status;
    assert(!stat("/dev/infiniband/soft0", &status) && S_ISCHR(status.st_mode));
    assert(!access("/dev/infiniband/soft0", R_OK | W_OK));
    assert(!stat("/", &status) && S_ISDIR(status.st_mode));
}

/* This runs before any library's constructor. */
__attribute__((section(".preinit_array"), used)) static void (*early)(void) = check_node;

static void check_sysfs(void) {
    char text[16];
    FILE *file = fopen(DEVICE "/ports/1/gid_attrs/types/0", "r");
    assert(file && fgets(text, sizeof text, file) && !strcmp(text, "RoCE v2\n") && !fclose(file));
    assert(ibv_read_sysfs_file(DEVICE, "ports/1/gid_attrs/ndevs/0", text, 3) == 2);
    assert(!strcmp(text, "lo"));
    assert(ibv_read_sysfs_file(DEVICE, "ports/1/gid_attrs/ndevs/0", text, 2) == -1);
    DIR *folder = opendir(DEVICE "/device/net/");
    assert(folder && !closedir(folder));
}

static int states;

static int count_states(const char *path, const struct stat *status, int kind, struct FTW *place) {
    char text[16];
    int fd = strcmp(path + place->base, "state") ? -1 : open(path, O_RDONLY | O_NOFOLLOW);
    states += fd >= 0 && read(fd, text, sizeof text) == 10 && !close(fd);
    return 0;
}

/* These functions open paths inside the C library. */
static void check_searches(void) {
    glob_t found;
    assert(!glob("/sys/class/infiniband/*/ports/?/state", 0, NULL, &found) && found.gl_pathc == 1);
    assert(!strcmp(found.gl_pathv[0], DEVICE "/ports/1/state"));
    struct dirent **entries;
    assert(scandir(DEVICE "/ports", &entries, NULL, alphasort) == 3);
    assert(!nftw(DEVICE "/ports", count_states, 4, FTW_PHYS) && states == 1);
    char card[PATH_MAX], *device = realpath(DEVICE "/device", NULL);
    assert(realpath(DEVICE "/../..", card) && !strcmp(card, device) && !strncmp(card, "/sys/", 5));
    int folder = open(card, O_RDONLY | O_DIRECTORY), file = openat(folder, "numa_node", O_RDONLY);
    assert(read(file, card, sizeof card) == 3 && !close(file) && !close(folder));
}

static int count_descriptors(void) {
    int count = 0;
    for (int fd = 0; fd < 256; fd++)
        count += fcntl(fd, F_GETFD) != -1;
    return count;
}

static void *block_in_open(void *path) { return open(path, O_RDONLY), NULL; }

int main(void) {
    check_sysfs();
    int descriptors = count_descriptors(), status;
    check_sysfs();
    check_searches();
    assert(count_descriptors() == descriptors);

    const char *absent[] = {DEVICE "/ports/1/gids/999", DEVICE "/ports/2", DEVICE "1",
                            DEVICE "/../libibverbs.so.1", DEVICE "/\xff", "/dev/infiniband/soft01"};
    for (size_t index = 0; index < sizeof absent / sizeof *absent; index++)
        assert(open(absent[index], O_RDONLY) == -1 && errno == ENOENT);
    const char *volatile null = NULL;
    assert(access(null, F_OK) == -1 && errno == EFAULT);

    struct stat made;
    umask(0);
    assert(!fstat(open("made", O_CREAT | O_WRONLY, 0642), &made) && (made.st_mode & 0777) == 0642);

    ibv_open_device(ibv_get_device_list(NULL)[0]);
    if (!fork())
        check_node(), check_sysfs(), _exit(0);
    assert(wait(&status) > 0 && status == 0);

    pthread_t thread;
    void *result;
    assert(!mkfifo("fifo", 0600) && !pthread_create(&thread, NULL, block_in_open, "fifo"));
    assert(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
    puts("done");
}
