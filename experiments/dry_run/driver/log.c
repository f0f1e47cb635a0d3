/* One log for each process. A line holds: kind, device, stream, name and details, between tabs. */
#include "stand_in.h"

#include <fcntl.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* The log is a file in $STAND_IN_LOGS if that is set, and else lies in memory. */
int stand_in_log(void) {
    static int file;
    static pid_t owner;
    pthread_mutex_lock(&lock);
    if (owner != getpid()) {
        const char *folder = getenv("STAND_IN_LOGS");
        char path[4096];
        owner = getpid();
        snprintf(path, sizeof path, "%s/%d.log", folder ? folder : "", owner);
        file = folder ? open(path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0644)
                      : memfd_create("stand-in log", MFD_CLOEXEC);
        if (file < 0) {
            perror(path);
            abort();
        }
    }
    pthread_mutex_unlock(&lock);
    return file;
}

void record(const char *kind, const void *stream, const char *name, const char *format, ...) {
    char details[512], line[8192];
    va_list values;
    va_start(values, format);
    vsnprintf(details, sizeof details, format, values);
    va_end(values);
    int length = snprintf(line, sizeof line, "%s\t%d\t%zu\t%.7000s\t%s\n", kind,
                          physical_device(current_device()), (size_t)stream, name, details);
    if (write(stand_in_log(), line, length) != length) {
        perror("The stand-in driver cannot write its log");
        abort();
    }
}

void record_plain(const char *kind, const void *stream, const char *name) {
    record(kind, stream, name, "%s", "");
}

/* A call that we have no answer for fails, so that no work goes uncounted. */
int refuse(const char *name) {
    fprintf(stderr, "The stand-in driver has no answer for %s.\n", name);
    record_plain("refused", NULL, name);
    return CUDA_ERROR_NOT_SUPPORTED;
}
