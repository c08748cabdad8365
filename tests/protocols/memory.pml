/* Memory whose stores may be seen in any order, as on aarch64.
 *
 * Each process has a buffer with a slot for each cell, and `drain` moves any slot to memory at any
 * time. A process sees its own stores at once. Loads are not reordered.
 * The including model defines PROCESSES and CELLS. */

byte memory[CELLS];
byte buffered[PROCESSES * CELLS];
bool pending[PROCESSES * CELLS];

#define SLOT(cell) (_pid * CELLS + (cell))
#define LOAD(cell) (pending[SLOT(cell)] -> buffered[SLOT(cell)] : memory[cell])

hidden byte scan;

inline commit(slot) {
    if
    :: pending[slot] -> memory[(slot) % CELLS] = buffered[slot]; pending[slot] = false; buffered[slot] = 0
    :: else
    fi
}

inline store(cell, value) {
    d_step { commit(SLOT(cell)); buffered[SLOT(cell)] = value; pending[SLOT(cell)] = true }
}

inline fence() {
    d_step { for (scan : 0 .. CELLS - 1) { commit(SLOT(scan)) }; skip }
}

/* Earlier stores are seen first. A later load may still pass it. */
inline store_release(cell, value) { fence(); store(cell, value) }

/* A model marks each ordering with a number, and `spin -DOMIT=number` leaves that one out. */
#ifndef OMIT
#define OMIT 0
#endif

inline publish(number, cell, value) {
    if
    :: OMIT == number -> store(cell, value)
    :: else -> store_release(cell, value)
    fi
}

inline full_fence(number) {
    if
    :: OMIT != number -> fence()
    :: else
    fi
}

/* Started last, so that the model's processes have the pids from 0. */
#define DRAIN                                                               \
    active [PROCESSES * CELLS] proctype drain() {                           \
        end: do :: d_step { pending[_pid - PROCESSES] -> commit(_pid - PROCESSES) } od \
    }
