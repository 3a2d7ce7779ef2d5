/* The few calls of μT-Kernel 3.0 that the tasks use, as kernel.c stands in for them. */
#ifndef QIATTN_HOST_TKERNEL_H
#define QIATTN_HOST_TKERNEL_H

#include <stddef.h>
#include <stdint.h>

typedef int INT, ID, ER, PRI;
typedef unsigned UINT, BOOL;
typedef int32_t SZ, TMO;
typedef uint32_t ATR;
typedef void (*FP)();

enum { E_OK = 0, E_RSATR = -11, E_PAR = -17, E_ID = -18, E_CTX = -25, E_LIMIT = -34 };
enum { E_OBJ = -41, E_NOEXS = -42, E_TMOUT = -50 };
enum { TMO_POL = 0, TMO_FEVR = -1 };
enum { TA_HLNG = 0x01, TA_USERBUF = 0x20, TA_RNG0 = 0, TA_RNG3 = 0x300 };
enum { TSK_SELF = 0 };

typedef struct {
    ATR tskatr;
    FP task;
    PRI itskpri;
    SZ stksz;
    void *bufptr;
} T_CTSK;

typedef struct {
    ATR intatr;
    FP inthdr;
} T_DINT;

ID tk_cre_tsk(const T_CTSK *wanted);
ER tk_del_tsk(ID id);
ER tk_sta_tsk(ID id, INT start_code);
ER tk_slp_tsk(TMO milliseconds);
ER tk_wup_tsk(ID id);
ER tk_dis_dsp(void);
ER tk_ena_dsp(void);
ER tk_def_int(UINT number, const T_DINT *wanted);

/* The interrupt controller's calls are here only so that board/zynq.c compiles. */
enum { IM_LEVEL, IM_EDGE };
void SetIntMode(UINT number, UINT mode);
void EnableInt(UINT number, INT level);
void EndOfInt(UINT number);

#endif
