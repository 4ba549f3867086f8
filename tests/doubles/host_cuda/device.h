// Runs CUDA C on the host. Each CUDA thread is a fiber, and blocks run one after another.
//
// A warp runs as far as it can before the next one starts, in an order that alternates between blocks.
// That is a legal schedule, and about the worst for code with a missing barrier.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)

using std::max;
using std::min;

struct Index {
    unsigned x, y;
};
static Index threadIdx, blockIdx, blockDim;

namespace fibers {

enum State { FRESH, READY, AT_VOTE, AT_BARRIER, DONE };
constexpr unsigned WARP = 32, MAX_THREADS = 1024, STACK = 64 << 10;

struct Fiber {
    ucontext_t context;
    jmp_buf place;
    bool has_left;
};

// swapcontext makes a system call each time. A jump is far quicker, but ASan cannot follow it to another stack.
static void leave(Fiber& from, Fiber& to) {
#ifdef __SANITIZE_ADDRESS__
    swapcontext(&from.context, &to.context);
#else
    from.has_left = true;
    if (_setjmp(from.place)) return;
    if (to.has_left) _longjmp(to.place, 1);
    setcontext(&to.context);
#endif
}

struct Thread : Fiber {
    State state;
    unsigned vote;
};
static Thread threads[MAX_THREADS];
static Fiber scheduler;
static char stacks[MAX_THREADS][STACK];
static const std::function<void()>* body;

[[noreturn]] static void fail(const char* message) {
    fprintf(stderr, "emulated GPU: %s\n", message);
    abort();
}

static void pause(State state) {
    threads[threadIdx.x].state = state;
    leave(threads[threadIdx.x], scheduler);
}

static void start() {
    for (;;) {
        (*body)();
        pause(DONE);
    }
}

static void resume(unsigned index) {
    Thread& thread = threads[index];
    if (thread.state == FRESH) {
        getcontext(&thread.context);
        thread.context.uc_stack = {stacks[index], 0, STACK};
        makecontext(&thread.context, start, 0);
    }
    threadIdx = {index, 0};
    leave(scheduler, thread);
}

static void run_warp(unsigned first) {
    const unsigned end = min(first + WARP, blockDim.x);
    for (;;) {
        unsigned voters = 0, ballot = 0;
        for (unsigned i = first; i < end; ++i) {
            if (threads[i].state <= READY) resume(i);
            if (threads[i].state == AT_VOTE) ++voters, ballot |= threads[i].vote << (i - first);
        }
        if (voters == 0) return;
        if (voters != WARP) fail("not every lane reached a warp vote");
        for (unsigned i = first; i < end; ++i) threads[i].state = READY, threads[i].vote = ballot;
    }
}

static void run_block() {
    const unsigned warps = (blockDim.x + WARP - 1) / WARP;
    for (;;) {
        for (unsigned i = 0; i < blockDim.x; ++i)
            if (threads[i].state != FRESH) threads[i].state = READY;
        for (unsigned i = 0; i < warps; ++i) run_warp(WARP * (blockIdx.x % 2 ? warps - 1 - i : i));
        unsigned waiting = 0;
        for (unsigned i = 0; i < blockDim.x; ++i) waiting += threads[i].state == AT_BARRIER;
        if (waiting == 0) return;
        if (waiting != blockDim.x) fail("not every thread reached a barrier");
    }
}

// A kernel with no barrier or vote needs no fibers, which is far quicker.
static bool on_fibers;

static void run_grid(Index grid, unsigned count, bool synchronises, const std::function<void()>& kernel) {
    body = &kernel;
    blockDim = {count, 1};
    on_fibers = synchronises;
    for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y)
        for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x)
            if (on_fibers) run_block();
            else for (threadIdx.x = 0; threadIdx.x < count; ++threadIdx.x) kernel();
}

}  // namespace fibers

static void __syncthreads() {
    if (!fibers::on_fibers) fibers::fail("a kernel that synchronises must have __launch_bounds__");
    fibers::pause(fibers::AT_BARRIER);
}

static unsigned __ballot_sync(unsigned mask, bool predicate) {
    if (mask != ~0u || !fibers::on_fibers) fibers::fail("only whole-warp votes, under __launch_bounds__");
    fibers::threads[threadIdx.x].vote = predicate;
    fibers::pause(fibers::AT_VOTE);
    return fibers::threads[threadIdx.x].vote;
}

static int __popc(unsigned bits) { return __builtin_popcount(bits); }

static int atomicAdd(int* address, int value) { return (*address += value) - value; }

static unsigned __float_as_uint(float value) {
    unsigned bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}
