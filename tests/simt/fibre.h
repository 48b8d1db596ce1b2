// A context switch. On x86-64 it is written by hand, since swapcontext makes a system call each time.
#pragma once

#include <sys/mman.h>
#include <ucontext.h>

#include <cstddef>
#include <new>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>
#endif

#ifdef __x86_64__
extern "C" void simt_switch(void** save, void* resume);
asm(R"(
  .text
  .type simt_switch, @function
simt_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
)");
#endif

namespace simt {

class Fibre {
 public:
  // Makes the next switch to this fibre call `entry`, which must call `arrive` first and never return.
  void reset(void (*entry)(), int colour) {
    if (!memory_) {
      memory_ = mmap(nullptr, kStack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (memory_ == MAP_FAILED) throw std::bad_alloc();
    }
    bottom_ = memory_, size_ = kStack - colour % 64 * 192;  // or all stack tops would share one cache set
#ifdef __SANITIZE_ADDRESS__
    constexpr size_t kUsed = 16 << 10;  // a fibre ends without unwinding its first frames
    __asan_unpoison_memory_region(static_cast<char*>(memory_) + size_ - kUsed, kUsed);
#endif
#ifdef __x86_64__
    void** top = reinterpret_cast<void**>(static_cast<char*>(memory_) + size_);
    top[-1] = nullptr, top[-2] = reinterpret_cast<void*>(entry);
    pointer_ = top - 8;
#else
    getcontext(&context_);
    context_.uc_stack = {memory_, 0, size_};
    makecontext(&context_, entry, 0);
#endif
  }

  // Leaves this fibre, which is the one running, for `next`.
  void switch_to(Fibre& next) {
#ifdef __SANITIZE_ADDRESS__
    left_ = this;
    __sanitizer_start_switch_fiber(nullptr, next.bottom_, next.size_);
#endif
#ifdef __x86_64__
    simt_switch(&pointer_, next.pointer_);
#else
    swapcontext(&context_, &next.context_);
#endif
    arrive();
  }

  static void arrive() {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_finish_switch_fiber(nullptr, &left_->bottom_, &left_->size_);
#endif
  }

 private:
  static constexpr size_t kStack = 128 << 10;
  static inline Fibre* left_ = nullptr;
  void* memory_ = nullptr;
  const void* bottom_ = nullptr;
  size_t size_ = 0;
#ifdef __x86_64__
  void* pointer_ = nullptr;
#else
  ucontext_t context_;
#endif
};

}  // namespace simt
