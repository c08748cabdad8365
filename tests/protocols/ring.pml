/* The submission ring: orchestrator/native/enqueue.py and runtime/aicpu/{loop,completion}.py.
 * Token and report rings follow the same pattern. */
#define PROCESSES 2
#define CELLS 4
#include "memory.pml"

#define SLOTS 2 /* cells 0 and 1 */
#define SUBMITTED 2
#define RETIRED 3
#define TASKS 4
#define SCRIBBLE 99

active proctype host() {
    byte task;
    for (task : 0 .. TASKS - 1) {
        task - LOAD(RETIRED) < SLOTS;
        store(task % SLOTS, task + 1);
        publish(1, SUBMITTED, task + 1)
    }
}

active proctype aicpu() {
    byte task;
    for (task : 0 .. TASKS - 1) {
        LOAD(SUBMITTED) > task;
        assert(LOAD(task % SLOTS) == task + 1);
        store(task % SLOTS, SCRIBBLE); /* the device writes in a record while it runs */
        publish(2, RETIRED, task + 1)
    }
}

DRAIN
