#!/bin/sh
# Usage: entrypoint.sh COMMAND... Runs it, then stays until the agents have stored what they hold.
stopped=false
trap 'stopped=true' TERM INT USR1
"$@" &
$stopped || wait $!  # A signal cuts this short.
status=$?
trap '' TERM USR1  # Repeated signals would make torchrun leave before its workers.
if $stopped; then
    kill -TERM $!
    wait $!
    status=143  # Neither finished nor failed: run it again.
fi
mithril wait || [ $status != 0 ] || status=1
exit $status
