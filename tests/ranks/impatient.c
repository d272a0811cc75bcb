// Preloaded into a rank: a timed wait of ten seconds or more runs out after a fifth of one, and
// the monotonic clock then leaps past its deadline. That is how a long pause of another rank looks.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <time.h>

static _Thread_local time_t leapt;

static int real_time(clockid_t clock, struct timespec* now) {
  return ((int (*)(clockid_t, struct timespec*))dlsym(RTLD_NEXT, "clock_gettime"))(clock, now);
}

int clock_gettime(clockid_t clock, struct timespec* now) {
  const int status = real_time(clock, now);
  now->tv_sec += leapt;
  return status;
}

int pthread_cond_clockwait(pthread_cond_t* condition, pthread_mutex_t* mutex, clockid_t clock,
                           const struct timespec* deadline) {
  struct timespec end = *deadline, now;
  real_time(clock, &now);
  end.tv_sec -= leapt;
  const time_t seconds = end.tv_sec - now.tv_sec;
  if (seconds >= 10) {
    end.tv_sec = now.tv_sec + (now.tv_nsec >= 800000000);
    end.tv_nsec = (now.tv_nsec + 200000000) % 1000000000;
  }
  const int status = ((__typeof__(&pthread_cond_clockwait))dlsym(
      RTLD_NEXT, "pthread_cond_clockwait"))(condition, mutex, clock, &end);
  if (status == ETIMEDOUT && seconds >= 10) leapt += seconds + 1;
  return status;
}

int pthread_cond_timedwait(pthread_cond_t* condition, pthread_mutex_t* mutex,
                           const struct timespec* deadline) {
  // The condition's own clock is unknown, but the two clocks are decades apart.
  const clockid_t clock = deadline->tv_sec > 1000000000 ? CLOCK_REALTIME : CLOCK_MONOTONIC;
  return pthread_cond_clockwait(condition, mutex, clock, deadline);
}
