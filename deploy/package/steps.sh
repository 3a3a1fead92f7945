# What the .deb and the .rpm do at each step of their lives.
settings=/etc/lbservice/lbservice.toml
# Debian's wrapper obeys policy-rc.d.
invoke=$(command -v deb-systemd-invoke || echo systemctl)

has_systemd() { [ -d /run/systemd/system ]; }

# Unpacking over an install by pip would mix two sets of libraries, and its units would hide ours.
refuse_install_by_hand() {
  for old in /opt/lbservice/pyvenv.cfg /etc/systemd/system/lbservice.service; do
    if [ -f "$old" ]; then
      echo "lbservice: $old is from an install by hand. Remove /opt/lbservice, /usr/local/bin/lbservice" \
        "and the units in /etc/systemd/system, and install again." >&2
      return 1
    fi
  done
}

# $1 is the command that finishes the upgrade later.
# A service that is not running stays so: on a first install there are no settings yet.
restart_if_running() {
  has_systemd || return 0
  systemctl daemon-reload
  systemctl --quiet is-active lbservice.service || return 0
  # A restart into settings that this version refuses would cut the node off.
  if [ -e $settings ] && ! /opt/lbservice/bin/lbservice check-config $settings >/dev/null; then
    echo "lbservice: the old process is still running. Mend $settings, then: $1" >&2
    return 1
  fi
  $invoke try-restart lbservice.service
}

# Not on an upgrade: the old process serves until it hands its connections over.
stop_for_good() {
  has_systemd || return 0
  $invoke stop lbservice.socket lbservice.service
  systemctl disable lbservice.socket lbservice.service
}

# The settings and /var/lib/lbservice are the operator's, and stay.
forget_units() {
  has_systemd || return 0
  systemctl daemon-reload
}
