#include "schedule.h"

#include "../blocks.h"

/* Runs start at multiples of this in an image, so a shorter gap is padding and holds no other run. */
#define ALIGNMENT 64
#define PASSES 3

/* Part of a run, and its way to or from the host. */
struct step {
    const struct device_run *run;
    int64_t at, nbytes;
    int64_t staged_at; /* -1: copied directly. */
    bool joined;       /* It extends the previous step's copy. */
};

/* Takes the next step; false when the round is over. */
static bool advance(const struct schedule *schedule, struct cursor *cursor, struct step *step) {
    if (cursor->run == schedule->run_count) return false;
    const struct device_run *run = &schedule->runs[cursor->run];
    const int64_t position = run->position + cursor->at, gap = position - cursor->staged_stop;
    *step = (struct step){run, cursor->at, run->nbytes - cursor->at, -1, false};
    if (run->layout || run->nbytes < SMALL_RUN_BYTES) {
        step->nbytes = min(step->nbytes, schedule->staging_bytes);
        step->joined = cursor->staged_stop && gap >= 0 && gap < ALIGNMENT && position % ALIGNMENT == 0;
        step->staged_at =
            cursor->staged_bytes + (step->joined ? gap : -cursor->staged_bytes & (ALIGNMENT - 1));
        if (step->staged_at + step->nbytes > schedule->staging_bytes) return false;
        cursor->staged_bytes = step->staged_at + step->nbytes;
    }
    cursor->staged_stop = step->staged_at < 0 ? 0 : position + step->nbytes;
    if ((cursor->at += step->nbytes) == run->nbytes) {
        cursor->run++;
        cursor->at = 0;
    }
    return true;
}

static void add_piece(struct action *action, uint64_t address, const struct step *step) {
    action->launch.pieces[action->pieces++] =
        (struct pack_piece){address, (uint32_t)step->staged_at, (uint32_t)step->nbytes};
}

static bool next_small_launch(struct schedule *schedule, struct action *action) {
    action->launch.layout.dims = 0;
    for (struct step step; action->pieces < PACK_MAX_PIECES && advance(schedule, &schedule->cursor, &step);)
        if (step.staged_at >= 0 && !step.run->layout)
            add_piece(action, step.run->address + (uint64_t)step.at, &step);
    return action->pieces;
}

static bool next_strided_launch(struct schedule *schedule, struct action *action) {
    for (struct step step; advance(schedule, &schedule->cursor, &step);) {
        if (!step.run->layout) continue;
        action->launch.layout = *step.run->layout;
        action->launch.at = step.at;
        add_piece(action, step.run->address, &step);
        return true;
    }
    return false;
}

static bool next_copy(struct schedule *schedule, struct action *action) {
    struct step step;
    if (!advance(schedule, &schedule->cursor, &step)) return false;
    action->position = step.run->position + step.at;
    action->address = step.staged_at < 0 ? step.run->address : schedule->staging + (uint64_t)step.staged_at;
    struct cursor ahead = schedule->cursor;
    do {
        schedule->cursor = ahead;
        action->nbytes = step.run->position + step.at + step.nbytes - action->position;
    } while (advance(schedule, &ahead, &step) && step.joined);
    return true;
}

bool schedule_next(struct schedule *schedule, struct action *action) {
    /* Each pass walks the whole round, and picks out its own kind of action. */
    static bool (*const passes[2][PASSES])(struct schedule *, struct action *) = {
        {next_small_launch, next_strided_launch, next_copy},
        {next_copy, next_small_launch, next_strided_launch},
    };
    action->pieces = 0;
    action->launch.staging = schedule->staging;
    action->launch.unpack = schedule->upload;
    while (schedule->round.run < schedule->run_count) {
        if (passes[schedule->upload][schedule->pass](schedule, action)) return true;
        if (++schedule->pass == PASSES) {
            schedule->pass = 0;
            schedule->round = (struct cursor){.run = schedule->cursor.run, .at = schedule->cursor.at};
        }
        schedule->cursor = schedule->round;
    }
    return false;
}

const char *schedule_check(const struct schedule *schedule, int64_t memory_bytes) {
    int64_t at = 0;
    for (size_t i = 0; i < schedule->run_count; i++) {
        const struct device_run *run = &schedule->runs[i];
        if (run->position < at || run->nbytes < 1 || run->nbytes > memory_bytes - run->position)
            return "a run is empty, out of order or lies outside the memory";
        if (run->layout && !layout_holds(run->layout, run->nbytes)) return "a layout does not match its run";
        /* Only an upload may use the same host bytes twice. */
        if (!schedule->upload) at = run->position + run->nbytes;
    }
    return NULL;
}
