# Runs the service in a pod. $1 is a folder of this pod's own, and the other words are the service's flags.
#
# The DaemonSet controller goes on to another node as soon as the new pod is ready, or the old pod is not.
# So a new pod is ready only once it has proved itself, and an old pod stays ready whatever the new one does.
pod=$1
shift
trap 'stopping=1; kill "$child"' TERM
# The folder outlives the container, and the next container must prove itself again.
trap 'rm -f "$pod/proven"' EXIT
rm -f "$pod/proven" "$pod/pid"

# Runs a command in such a way that SIGTERM is passed on to it, and then ends this script.
run() {
  "$@" &
  child=$!
  wait "$child"
  status=$?
  if [ -n "$stopping" ]; then
    wait "$child"
    exit 0
  fi
  return "$status"
}

# If another pod's process has the state folder, it is left alone unless this image and these flags work.
if ! flock --nonblock "$STATE_DIRECTORY" true; then
  run python3 -m lbservice.cli.host.chart_pod try "$pod" "$@" || exit
fi
python3 -m lbservice.cli.host.chart_pod soak "$pod" "$SOAK_SECONDS" &

while :; do
  # When this file exists, the service writes its pid there only once it has taken over.
  : >"$pod/pid"
  if ! run twistd --nodaemon --pidfile="$pod/pid" lbservice --take-over "$@"; then
    # A proven pod that was starting again may have lost the race with a newer pod. Any other failure is a crash.
    if [ ! -e "$pod/proven" ] || [ -s "$pod/pid" ]; then exit 1; fi
    run sleep 1
  fi
  # A newer pod has taken over. This one waits to be deleted, and serves again if that pod's process ends first.
  run flock "$STATE_DIRECTORY" true
done
