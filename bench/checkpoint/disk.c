#include "bench/checkpoint/disk.h"

#include "bench/checkpoint/trainer.h"

#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <sys/random.h>
#include <unistd.h>

enum { BUFFER_BYTES = 1 << 20, QUEUED_BYTES = 8 << 20, OPEN_FOLDERS = 8 };

/* ftw has no place for a context. */
static int64_t counted_bytes;

static int count_entry(const char *path, const struct stat *facts, int kind)
{
    (void)path;
    counted_bytes += kind == FTW_F ? facts->st_size : 0;
    return 0;
}

int64_t disk_bytes_in(const char *folder)
{
    counted_bytes = 0;
    require_system(ftw(folder, count_entry, OPEN_FOLDERS) == 0, folder);
    return counted_bytes;
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place)
{
    (void)facts, (void)kind;
    return place->level > 0 ? remove(path) : 0;
}

void disk_empty(const char *folder)
{
    require_system(nftw(folder, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS) == 0, folder);
    int descriptor = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    require_system(descriptor >= 0 && syncfs(descriptor) == 0 && close(descriptor) == 0, folder);
}

/* Some disks are faster with zeros. */
static const char *random_buffer(void)
{
    static _Alignas(4096) char buffer[BUFFER_BYTES];
    static ssize_t filled;
    while (filled < BUFFER_BYTES) {
        ssize_t got = getrandom(buffer + filled, BUFFER_BYTES - filled, 0);
        require_system(got > 0, "getrandom");
        filled += got;
    }
    return buffer;
}

void disk_write_bare(const char *folder, int64_t bytes, bool queues_early)
{
    char path[4096];
    require_system(snprintf(path, sizeof path, "%s/bare", folder) < (int)sizeof path, folder);
    int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    require_system(file >= 0, path);
    for (int64_t done = 0, queued = 0; done < bytes;) {
        ssize_t put = write(file, random_buffer(), bytes - done < BUFFER_BYTES ? bytes - done : BUFFER_BYTES);
        require_system(put > 0, path);
        done += put;
        if (queues_early && done - queued >= QUEUED_BYTES) {
            require_system(sync_file_range(file, queued, done - queued, SYNC_FILE_RANGE_WRITE) == 0, path);
            queued = done;
        }
    }
    require_system(fsync(file) == 0 && close(file) == 0, path);
}
