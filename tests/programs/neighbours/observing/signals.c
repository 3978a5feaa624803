// Prints what a program can tell of a timer's signal, for each way of setting its handler.
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

static volatile sig_atomic_t ticks;

static void tick(int number) { ticks++; }
static void tick_with_details(int number, siginfo_t *about, void *context) { ticks += about->si_signo == number; }

static void set(int flags) {
    struct sigaction action = {.sa_handler = tick, .sa_flags = flags};
    if (flags & SA_SIGINFO) action.sa_sigaction = tick_with_details;
    sigaction(SIGALRM, &action, NULL);
}

static void every(int microseconds) {
    struct itimerval timer = {{0, microseconds}, {0, microseconds}};
    setitimer(ITIMER_REAL, &timer, NULL);
}

static void show_action(const char *way) {
    struct sigaction action;
    sigaction(SIGALRM, NULL, &action);
    int is_own = action.sa_handler == tick || action.sa_sigaction == tick_with_details;
    printf("%s: own handler %d, flags %x\n", way, is_own, action.sa_flags);
}

// None of these calls can be interrupted.
static void look_for_files(const char *way) {
    int failures = 0;
    ticks = 0;
    every(500);
    while (ticks < 400) {
        struct stat status;
        int file = open("Cargo.toml", O_RDONLY);
        DIR *folder = opendir("src");
        failures += file < 0 || !folder || stat("Cargo.toml", &status) || access("Cargo.toml", R_OK);
        close(file);
        if (folder) closedir(folder);
    }
    every(0);
    show_action(way);
    printf("%s: %d failures\n", way, failures);
}

#define INTERRUPTED(call) printf("%s: %d\n", #call, (call) == -1 && errno == EINTR)

// Each of these would wait for ever. The child ends the program if one does.
static void wait_in_vain(void) {
    char fifo[4096], byte;
    int ends[2], pair[2], listener = socket(AF_UNIX, SOCK_STREAM, 0);
    struct { sa_family_t family; char path[8]; } address = {AF_UNIX, "socket"};
    pid_t parent = getpid(), child = fork();
    if (!child) sleep(100), kill(parent, SIGKILL), _exit(0);
    chdir(getenv("OUT_DIR"));
    pipe(ends), socketpair(AF_UNIX, SOCK_STREAM, 0, pair), mkfifo("fifo", 0600);
    bind(listener, (struct sockaddr *)&address, sizeof address), listen(listener, 1);
    flock(open("lock", O_CREAT | O_RDWR, 0600), LOCK_EX);
    int lock = open("lock", O_RDWR);
    set(0);
    every(5000);
    INTERRUPTED(read(ends[0], &byte, 1));
    INTERRUPTED(recv(pair[0], &byte, 1, 0));
    INTERRUPTED(accept(listener, NULL, NULL));
    INTERRUPTED(open("fifo", O_RDONLY));
    INTERRUPTED(open("fifo", O_WRONLY));
    INTERRUPTED(flock(lock, LOCK_EX));
    INTERRUPTED(waitpid(child, NULL, 0));
    INTERRUPTED(pause());
    while (write(ends[1], fifo, sizeof fifo) > 0) {}
    INTERRUPTED(write(ends[1], fifo, sizeof fifo));
    every(0);
    kill(child, SIGKILL), waitpid(child, NULL, 0);

    // With SA_RESTART the call goes on waiting.
    pipe(ends);
    if (!fork()) usleep(100000), write(ends[1], "", 1), _exit(0);
    set(SA_RESTART);
    every(5000);
    INTERRUPTED(read(ends[0], &byte, 1));
    every(0);
    wait(NULL), unlink("fifo"), unlink("socket");
}

int main(void) {
    set(0), look_for_files("sigaction");
    set(SA_SIGINFO), look_for_files("SA_SIGINFO");
    set(SA_RESTART), look_for_files("SA_RESTART");
    signal(SIGALRM, tick), siginterrupt(SIGALRM, 1), look_for_files("siginterrupt");
    siginterrupt(SIGALRM, 0), show_action("siginterrupt undone");
    sigset(SIGALRM, tick), look_for_files("sigset");
    printf("signal returns it: %d\n", signal(SIGALRM, tick) == tick);

    struct { void *handler; unsigned long flags, restorer, mask; } raw;
    syscall(SYS_rt_sigaction, SIGALRM, NULL, &raw, sizeof raw.mask);
    raw.flags &= ~(unsigned long)SA_RESTART;
    syscall(SYS_rt_sigaction, SIGALRM, &raw, NULL, sizeof raw.mask);
    look_for_files("syscall");

    set(SA_RESETHAND), show_action("once"), raise(SIGALRM), show_action("once, afterwards");
    wait_in_vain();
}
