# What a detour adds to a call, beside the guest's own kprobe. Figures are emulated ticks.
set -e
guest() { lab-agent run guest "$@"; }
trace() {
    hbp trace guest "$@" --format json >/tmp/records 2>/tmp/notes &
    until grep -qs armed /tmp/notes; do kill -0 $! && sleep 0.1; done
}
stop() { kill -INT $! && wait $! && rm /tmp/notes /tmp/records; }
# added CALL: the median of 2,000 calls, less that of the call alone.
added() { echo $(($(guest caller "$1" 2000 | cut -d' ' -f1) - $(cut -d' ' -f1 "/tmp/$1"))); }
# What is added to getppid by means: from the first record of 20,000 until hbp has written the last.
added_in_all() {
    sleep 1 && skipped=$(wc -l </tmp/records) && guest caller getppid 20000 >/dev/null && sleep 2
    first=$(sed -n "$((skipped + 1))s/.*T\(.*\)Z.*/\1/p" /tmp/records)
    echo "$first:$(stat -c %y /tmp/records | cut -d' ' -f2):$(cut -d' ' -f2 /tmp/getppid)" |
        awk -F: '{ print int((($4 - $1) * 3600 + ($5 - $2) * 60 + $6 - $3 + 86400) % 86400 * 200e6 / 20000) - $7 }'
}
# row NAME TICKS LIMIT
row() { printf '%-52s %7d %7d  %s\n' "$1" "$2" "$3" "$([ "$2" -le "$3" ] && echo met || echo MISSED)"; }
kprobe() {
    guest "cd /sys/kernel/tracing; echo 'p:ours $2' >kprobe_events; echo 1 >events/kprobes/ours/enable"
    added "$1"
    guest 'cd /sys/kernel/tracing; echo 0 >events/kprobes/ours/enable; echo >kprobe_events'
}

for call in getppid open; do guest caller $call 20000 >/tmp/$call; done
guest mount -t tracefs none /sys/kernel/tracing
plain=$(kprobe getppid '__x64_sys_getppid $arg1 $arg2 $arg3')
with_path=$(kprobe open 'do_sys_openat2 +0($arg2):ustring')
guest umount /sys/kernel/tracing
echo "The guest's kprobe adds $plain ticks to getppid, and $with_path to an open with its path."
printf '%-52s %7s %7s\n' 'added to a call' ticks limit

trace __x64_sys_getppid --if '$pid == 1'
row 'a condition that fails' "$(added getppid)" $((plain / 50))
stop
trace __x64_sys_getppid --process init
row 'another process' "$(added getppid)" $((plain / 50))
stop
trace __x64_sys_getppid --strategy detour
row 'the record of getppid, by medians' "$(added getppid)" $((plain / 5))
row 'the same by means, with draining and JSON' "$(added_in_all)" 12273
stop
trace do_sys_openat2 --strategy detour
row 'the record of an open with its path, by medians' "$(added open)" $((with_path / 3))
stop
if [ "$1" = patched ]; then
    trace __x64_sys_getppid
    row 'a record of the patched Xen, by medians' "$(added getppid)" 12000
    row 'the same by means, with draining and JSON' "$(added_in_all)" 12000
    stop
fi

# The traced process wakes each millisecond, and the other one keeps calling the traced function.
guest 'cp /bin/caller /tmp/busy; taskset 1 /tmp/busy nap 100000000 >/dev/null 2>&1 &'
others() { guest taskset 1 caller open 50000 | cut -d' ' -f2; }
alone=$(others)
for binding in '--binding tripwire' ''; do
    trace do_sys_openat2 --process busy $binding
    # What follows arming is no part of the lasting cost.
    sleep 1
    echo "A busy traced process slows another by $((100 * ($(others) - alone) / alone))% with ${binding:-the defaults}."
    stop
done
guest killall busy
