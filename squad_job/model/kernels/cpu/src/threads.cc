// Runs an op's tasks on the calling thread and on helpers. No result depends on which thread takes a task.
#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "op.h"

namespace squad_job {
namespace {

// Takes denormal numbers for 0 while it lives, as TensorFlow's own ops do. They are many times slower.
class WithoutDenormals {
 public:
#if defined(__x86_64__)
  WithoutDenormals() : before_(_mm_getcsr()) { _mm_setcsr(before_ | 0x8040); }
  ~WithoutDenormals() { _mm_setcsr(before_); }
#else
  WithoutDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(before_));
    asm volatile("msr fpcr, %0" : : "r"(before_ | 1 << 24) : "memory");
  }
  ~WithoutDenormals() { asm volatile("msr fpcr, %0" : : "r"(before_) : "memory"); }
#endif

 private:
  uint64_t before_;
};

class Job {
 public:
  Job(int64_t count, const std::function<void(int64_t)>& task) : count_(count), task_(task) {}

  // Takes tasks until none is left. A helper that comes late finds none, and so never touches `task_`.
  void work() {
    const WithoutDenormals flushing;
    for (int64_t number; (number = next_++) < count_; done_++) {
      try {
        task_(number);
      } catch (...) {
        if (!failed_.exchange(true)) failure_ = std::current_exception();
      }
    }
  }

  // What is left by now is shorter than a sleep and a wake would be.
  void wait() {
    while (done_ < count_) std::this_thread::yield();
    if (failed_) std::rethrow_exception(failure_);
  }

 private:
  const int64_t count_;
  const std::function<void(int64_t)>& task_;
  std::atomic<int64_t> next_{0}, done_{0};
  std::atomic<bool> failed_{false};
  std::exception_ptr failure_;
};

class Helpers {
 public:
  // Has up to `count` helpers join the job. There are as many as the most that any job has wanted.
  void invite(const std::shared_ptr<Job>& job, int64_t count) {
    {
      const std::lock_guard lock(mutex_);
      for (; started_ < count; started_++) std::thread(&Helpers::serve, this).detach();
      invitations_.insert(invitations_.end(), count, job);
    }
    for (int64_t n = 0; n < count; n++) invited_.notify_one();
  }

 private:
  void serve() {
    while (true) {
      std::unique_lock lock(mutex_);
      invited_.wait(lock, [this] { return !invitations_.empty(); });
      const std::shared_ptr<Job> job = std::move(invitations_.front());
      invitations_.pop_front();
      lock.unlock();
      job->work();
    }
  }

  std::mutex mutex_;
  std::condition_variable invited_;
  std::deque<std::shared_ptr<Job>> invitations_;
  int64_t started_ = 0;
};

constexpr int kMostThreads = 4096;

}  // namespace

void Call::in_parallel(int64_t count, const std::function<void(int64_t)>& task) {
  static Helpers* const helpers = new Helpers;  // never freed, as its threads run until the process ends
  const double threads = attribute("threads");
  require(threads >= 1 && threads <= kMostThreads, "threads must be from 1 to 4096");
  const auto job = std::make_shared<Job>(count, task);
  if (const int64_t wanted = std::min<int64_t>(threads, count) - 1; wanted > 0) helpers->invite(job, wanted);
  job->work();
  job->wait();
}

}  // namespace squad_job
