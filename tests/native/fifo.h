// A FIFO that blocks on a mutex and finds its storage through the hooks, as pto-isa's does.
#include <atomic>
#include <condition_variable>
#include <dlfcn.h>
#include <mutex>
#include <new>
#include <thread>

struct Fifo {
    std::mutex mutex;
    std::condition_variable changed;
    int pushed = 0, popped = 0;
    float slots[2];

    void push(float value) {
        std::unique_lock lock(mutex);
        changed.wait(lock, [&] { return pushed - popped < 2; });
        slots[pushed++ % 2] = value;
        changed.notify_all();
    }

    float pop() {
        std::unique_lock lock(mutex);
        changed.wait(lock, [&] { return pushed > popped; });
        changed.notify_all();
        return slots[popped++ % 2];
    }
};

static Fifo &fifo(uint64_t key) {
    struct Storage {
        std::atomic<int> state;
        alignas(Fifo) char bytes[sizeof(Fifo)];
    };
    static auto hook =
        (void *(*)(uint64_t, size_t))dlsym(RTLD_DEFAULT, "pto_sim_get_pipe_shared_state");
    auto *storage = (Storage *)hook(key, sizeof(Storage));
    int untouched = 0;
    if (storage->state.compare_exchange_strong(untouched, 1)) {
        new (storage->bytes) Fifo;
        storage->state = 2;
    }
    while (storage->state != 2) std::this_thread::yield();
    return *(Fifo *)storage->bytes;
}

static uint32_t subblock() {
    static auto hook = (uint32_t(*)())dlsym(RTLD_DEFAULT, "pto_sim_get_subblock_id");
    return hook();
}
