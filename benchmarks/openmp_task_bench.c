/* The baseline for Task Bench: one producer and two threads run a grid of tasks with `task depend`.
 * A task adds up its inputs and then works on the sum, in steps that depend on each other. */
#include <omp.h>
#include <stdint.h>

enum { LINE = 16 };

/* `graph` holds, for each task, the cell that it writes and the `inputs` cells that it reads. */
double run_grid(uint32_t *cells, const int *graph, int tasks, int inputs, int steps) {
    double started = omp_get_wtime();
#pragma omp parallel num_threads(2)
#pragma omp single
    for (int task = 0; task < tasks; task++) {
        const int *named = graph + (1 + inputs) * task;
#pragma omp task depend(iterator(i = 1 : inputs + 1), in : cells[LINE * named[i]]) \
    depend(out : cells[LINE * named[0]]) firstprivate(named)
        {
            uint32_t value = 0;
            for (int i = 1; i <= inputs; i++) value += cells[LINE * named[i]];
            for (int step = 0; step < steps; step++) value = value * value + value + 1;
            cells[LINE * named[0]] = value;
        }
    }
    return omp_get_wtime() - started;
}
