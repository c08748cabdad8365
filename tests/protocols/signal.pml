/* A signal wakes only the workers that have a waiting core: `wake_workers`. */
#define PROCESSES 2
#define CELLS 2
#include "memory.pml"
#include "bells.pml"

#define COUNTER 0
#define HAS_WAITERS 1

active proctype notifier() {
    byte seen;
    bool won;
    store_release(COUNTER, 1);
    full_fence(1);
    if :: LOAD(HAS_WAITERS) -> ring(3, 0) :: else fi
}

active proctype worker() {
    byte ticket;
    do
    :: if
        :: LOAD(COUNTER) -> break
        :: else ->
            if :: !LOAD(HAS_WAITERS) -> store_release(HAS_WAITERS, 1) :: else fi;
            rest(0);
            if :: ticket -> full_fence(2) :: else fi
        fi
    od
}

DRAIN
