# The end of `cargo xtask install-check`, as dom0 runs it.
set -e
lab-agent run guest 'while :; do cat /etc/passwd; sleep 1; done' >/dev/null &
for hbp in hbp-from-packages hbp-from-git; do
    echo "$hbp traces the guest"
    "./$hbp" trace guest do_sys_openat2 --count 3 >opens
    grep 'cat.*"/etc/passwd"' opens
done

echo "the sensor traces the guest"
: >opens
./sensor guest >opens &
until grep -m1 'cat opens /etc/passwd' opens; do
    kill -0 $!
    sleep 1
done
kill $!
wait $! || [ $? = 143 ]
