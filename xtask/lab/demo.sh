# The demo, as dom0 runs it.
show() {
    printf '\ndom0# %s\n' "$*"
    "$@"
}

show hbp list || exit
chores='while :; do cat /etc/passwd; ls /tmp; date >/tmp/today; wc /proc/uptime; sleep 1; done'
printf '\nguest# %s\n' "$chores"
lab-agent run guest "$chores" >/dev/null &
show hbp trace guest do_sys_openat2 --count 12 2>&1
