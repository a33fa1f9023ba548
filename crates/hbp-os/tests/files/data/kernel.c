/* The source of kernel.dll.gz and kernel.pdb.xz, which a real compiler and linker wrote:
 *
 *   clang --target=x86_64-pc-windows-msvc -O1 -g -gcodeview -fms-extensions \
 *       -ffile-compilation-dir=. -c kernel.c -o kernel.obj
 *   lld-link /dll /noentry /debug /pdbaltpath:kernel.pdb /pdbsourcepath:. /timestamp:1 \
 *       /export:PsGetProcessId /export:NtBuildNumber,DATA /export:HeapAlloc=NTDLL.RtlAllocateHeap \
 *       kernel.obj
 *   gzip -9n kernel.dll && xz -9 kernel.pdb
 *
 * The tests' expected values are those that llvm-pdbutil and llvm-readobj print for them. */

struct _LIST_ENTRY {
    struct _LIST_ENTRY *Flink, *Blink;
};

struct _MMVAD_FLAGS {
    unsigned Lock : 4;
    unsigned VadType : 3;
    unsigned Protection : 13;
    unsigned PrivateMemory : 1;
};

struct _EPROCESS {
    char Pcb[0x440];
    void *UniqueProcessId;
    struct _LIST_ENTRY ActiveProcessLinks;
    union {
        unsigned Flags;
        struct _MMVAD_FLAGS Bits;
    };
    /* Offsets from 0x8000 on are stored in a longer form. */
    char Gap[0x12000];
    char ImageFileName[15];
};

struct _LIST_ENTRY PsActiveProcessHead = {&PsActiveProcessHead, &PsActiveProcessHead};
unsigned NtBuildNumber = 0xf0004a61;

void *PsGetProcessId(struct _EPROCESS *process) { return process->UniqueProcessId; }

unsigned PspExitThread(struct _EPROCESS *process) { return process->Bits.VadType; }
