// Preloaded, this shows a hook each C library call that changes a file under one folder, whichever library makes it.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

enum { GO_ON, FAIL, TEAR };  // what the hook answers
static int (*hook)(const char *operation, const char *path);
static char root[PATH_MAX];

void watch(const char *folder, void *new_hook) {
  snprintf(root, sizeof root, "%s", folder);
  hook = new_hook;
}

static int ask(const char *operation, int descriptor, const char *name) {
  if (!hook) return GO_ON;
  char link[64], folder[PATH_MAX] = "", path[2 * PATH_MAX];
  int before = errno;
  if (!name || name[0] != '/') {
    snprintf(link, sizeof link, descriptor == AT_FDCWD ? "/proc/self/cwd" : "/proc/self/fd/%d", descriptor);
    if (readlink(link, folder, sizeof folder - 1) < 0) folder[0] = 0;
  }
  snprintf(path, sizeof path, "%s%s%s", folder, folder[0] && name ? "/" : "", name ? name : "");
  int answer = strncmp(path, root, strlen(root)) ? GO_ON : hook(operation, path);
  errno = answer == FAIL ? ENOSPC : before;
  return answer;
}

#define REAL(name) ((long (*)())dlsym(RTLD_NEXT, #name))
#define WATCH(type, name, parameters, arguments, operation, descriptor, path) \
  type name parameters { return ask(operation, descriptor, path) == FAIL ? -1 : (type)REAL(name) arguments; }

WATCH(int, mkdir, (const char *path, mode_t mode), (path, mode), "mkdir", AT_FDCWD, path)
WATCH(int, rmdir, (const char *path), (path), "rmdir", AT_FDCWD, path)
WATCH(int, unlink, (const char *path), (path), "unlink", AT_FDCWD, path)
WATCH(int, unlinkat, (int at, const char *path, int flags), (at, path, flags), "unlink", at, path)
WATCH(int, rename, (const char *from, const char *to), (from, to), "rename", AT_FDCWD, to)
WATCH(int, renameat, (int a, const char *from, int b, const char *to), (a, from, b, to), "rename", b, to)
WATCH(int, chmod, (const char *path, mode_t mode), (path, mode), "chmod", AT_FDCWD, path)
WATCH(int, fsync, (int file), (file), "fsync", file, NULL)
WATCH(int, ftruncate64, (int file, off64_t size), (file, size), "truncate", file, NULL)
WATCH(ssize_t, writev, (int file, const struct iovec *parts, int count), (file, parts, count), "write", file, NULL)

ssize_t write(int file, const void *bytes, size_t count) {
  int answer = ask("write", file, NULL);
  if (answer == TEAR) {  // The hook has left the rest to us: half is written, and then the process dies.
    REAL(write)(file, bytes, count / 2);
    REAL(kill)(getpid(), 9);
  }
  return answer == FAIL ? -1 : REAL(write)(file, bytes, count);
}

#define WATCH_OPEN(name, first, at, arguments)                                              \
  int name(first const char *path, int flags, ...) {                                        \
    va_list rest;                                                                           \
    va_start(rest, flags);                                                                  \
    int mode = va_arg(rest, int);                                                           \
    va_end(rest);                                                                           \
    if (flags & (O_WRONLY | O_RDWR) && ask("create", at, path) == FAIL) return -1;          \
    return REAL(name) arguments;                                                            \
  }
#define FOLDER int folder,

WATCH_OPEN(open, , AT_FDCWD, (path, flags, mode))
WATCH_OPEN(open64, , AT_FDCWD, (path, flags, mode))
WATCH_OPEN(openat, FOLDER, folder, (folder, path, flags, mode))
WATCH_OPEN(openat64, FOLDER, folder, (folder, path, flags, mode))
