/* Doorbells: runtime/native/waiting.py. Only atomic operations change them, and those act on
 * memory directly. */
#define ARMED 1

byte bells[2];
bool asleep[2];

inline ring(number, bell) {
    full_fence(number);
    seen = bells[bell];
    if
    :: seen & ARMED ->
        d_step { won = bells[bell] == seen; bells[bell] = bells[bell] + won };
        if :: won -> asleep[bell] = false :: else fi
    :: else
    fi
}

inline rest(bell) {
    if
    :: ticket ->
        asleep[bell] = bells[bell] == ticket; /* FUTEX_WAIT compares and sleeps in one step */
        !asleep[bell];
        ticket = 0
    :: else -> d_step { bells[bell] = bells[bell] | ARMED; ticket = bells[bell] }
    fi
}
