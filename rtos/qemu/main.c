/* Runs the C kernel on the tiles that qiattn_sim.qemu loads, which describes both formats. */
#include <stdint.h>

#include "qiattn_kernel.h"

#define GLOBAL_TIMER_COUNT (*(volatile uint32_t *)0xF8F00200u)
#define GLOBAL_TIMER_CONTROL (*(volatile uint32_t *)0xF8F00208u)

/* ARM semihosting. */
enum { SYS_OPEN = 0x01, SYS_WRITE0 = 0x04, SYS_WRITE = 0x05, SYS_EXIT = 0x18 };
enum { WRITE_BINARY = 5, RUN_TIME_ERROR = 0x20023, APPLICATION_EXIT = 0x20026 };

typedef struct {
    uint64_t count;
    uint16_t words[];
} request;

typedef struct {
    uint32_t fault, ticks;
    uint16_t words[];
} answer;

extern const request requests;
extern answer answers;
uint32_t semihost(uint32_t operation, uintptr_t argument);
void spin(uint32_t instructions);

static void fail(const char *message)
{
    semihost(SYS_WRITE0, (uintptr_t)message);
    semihost(SYS_EXIT, RUN_TIME_ERROR);
}

void crashed(void)
{
    fail("the processor took an exception\n");
}

int main(void)
{
    GLOBAL_TIMER_CONTROL = 1;
    /* The first answer times a known number of instructions. */
    uint32_t start = GLOBAL_TIMER_COUNT;
    spin(CALIBRATION_INSTRUCTIONS);
    answers.ticks = GLOBAL_TIMER_COUNT - start;

    answer *out = (answer *)answers.words;
    for (const request *in = &requests; in->count; in = (const request *)(in->words + in->count)) {
        const uint32_t words = (uint32_t)in->count - QI_TILE_HEADER_WORDS;
        start = GLOBAL_TIMER_COUNT;
        out->fault = qi_kernel_tile(in->words, in->words + QI_TILE_HEADER_WORDS, words, out->words);
        out->ticks = GLOBAL_TIMER_COUNT - start;
        out = (answer *)(out->words + words);
    }

    static const char name[] = "answers.bin";
    const uintptr_t opening[] = {(uintptr_t)name, WRITE_BINARY, sizeof name - 1};
    const uintptr_t writing[] = {semihost(SYS_OPEN, (uintptr_t)opening), (uintptr_t)&answers,
                                 (uintptr_t)out - (uintptr_t)&answers};
    if (semihost(SYS_WRITE, (uintptr_t)writing))
        fail("the answers could not be written\n");
    semihost(SYS_EXIT, APPLICATION_EXIT);
}
