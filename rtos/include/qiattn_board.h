/* All that the tasks need of a board. board/zynq.c is the Zynq-7000's. */
#ifndef QIATTN_BOARD_H
#define QIATTN_BOARD_H

#include <stdint.h>
#include <tk/tkernel.h>

/* Gives the number by which the clock's rate is divided: 1, unless someone else has slowed it. */
uint32_t qi_board_start_clock(void);
/* A clock that never wraps, and that the host can read too. */
uint64_t qi_board_now(void);

uint32_t qi_board_read(uint32_t address);
void qi_board_write(uint32_t address, uint32_t value);
/* Every access before it is seen, by the host and the DMA, before any after it. */
void qi_board_barrier(void);

void qi_board_enable_interrupt(UINT number, BOOL is_level);
void qi_board_end_interrupt(UINT number);

#endif
