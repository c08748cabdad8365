/* Sleeping and waking: runtime/native/waiting.py. A lost wake-up is an invalid end state.
 * The host waits for the watermark, which adds `wake_host_at` (runtime/aicpu/completion.py). */
#define PROCESSES 4
#define CELLS 3
#include "memory.pml"
#include "bells.pml"

#define WORK 0 /* and 1: a cell for each publisher */
#define RETIRED 2
#define NEVER 255

byte wake_host_at = NEVER; /* only atomic operations change it */

active [2] proctype publisher() {
    byte seen;
    bool won;
    store_release(WORK + _pid, 1);
    ring(1, 0)
}

active proctype aicpu() {
    byte ticket, seen, retired, found, wanted;
    bool won;
    do
    :: retired == 2 -> break
    :: else ->
        found = LOAD(WORK);
        found = found + LOAD(WORK + 1);
        if
        :: found == retired -> rest(0)
        :: else ->
            ticket = 0;
            retired = found;
            store_release(RETIRED, retired);
            full_fence(2);
            wanted = wake_host_at;
            if
            :: retired >= wanted ->
                wake_host_at = (wake_host_at == wanted -> NEVER : wake_host_at);
                ring(3, 1)
            :: else
            fi
        fi
    od
}

active proctype host() {
    byte ticket;
    do
    :: if :: ticket -> wake_host_at = (wake_host_at < 2 -> wake_host_at : 2) :: else fi;
        if :: LOAD(RETIRED) == 2 -> break :: else -> rest(1) fi
    od
}

DRAIN
