/* The baseline for replay: one producer and two threads run a graph with `task depend`.
 * A task writes 16 floats: the sum of the rows that it reads, times a weight, plus one. */
#include <omp.h>

enum { ROW = 16, MOST_INPUTS = 3 };

/* `graph` holds, for each task, the row that it writes and the three that it reads.
 * With `inputs` 0, a task only adds one to its own row. Returns the seconds taken. */
double run_graph(float *rows, const int *graph, int tasks, int inputs) {
    double started = omp_get_wtime();
#pragma omp parallel num_threads(2)
#pragma omp single
    for (int task = 0; task < tasks; task++) {
        const int *named = graph + (1 + MOST_INPUTS) * task;
        float *out = rows + ROW * named[0];
        if (inputs == 0) {
#pragma omp task depend(inout : out[0]) firstprivate(out)
            for (int i = 0; i < ROW; i++) out[i] += 1;
        } else {
            float *a = rows + ROW * named[1], *b = rows + ROW * named[2], *c = rows + ROW * named[3];
#pragma omp task depend(in : a[0], b[0], c[0]) depend(out : out[0]) firstprivate(a, b, c, out)
            for (int i = 0; i < ROW; i++) out[i] = (a[i] + b[i] + c[i]) * 0.25f + 1;
        }
    }
    return omp_get_wtime() - started;
}
