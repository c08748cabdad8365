/* A result passes from a worker, through the AICPU, to another worker and to the host:
 * aicore_sim/core/worker.py and runtime/aicpu/{reports,dispatch,completion}.py. */
#define PROCESSES 3
#define CELLS 7
#include "memory.pml"

#define RESULT 0
#define REPORT 1
#define REPORTED 2
#define TOKEN 3
#define ISSUED 4
#define FAILURE_MARK 5
#define RETIRED 6

active proctype producer() {
    store(RESULT, 1);
    store(REPORT, 1);
    publish(1, REPORTED, 1)
}

active proctype aicpu() {
    LOAD(REPORTED);
    assert(LOAD(REPORT));
    store(TOKEN, 1);
    publish(2, ISSUED, 1);
    store(FAILURE_MARK, 1);
    publish(3, RETIRED, 1)
}

active proctype consumer_or_host() {
    if
    :: LOAD(ISSUED) -> assert(LOAD(TOKEN) && LOAD(RESULT))
    :: LOAD(RETIRED) -> assert(LOAD(FAILURE_MARK) && LOAD(RESULT))
    fi
}

DRAIN
