# shellcheck shell=sh
# Functions with which a node reads the limits of its own cgroup, in version 1 or 2.

# Prints the directory of the cgroup for the controller $1 that the process $2, or else the caller, is in.
cgroup_dir() {
    path=$(sed -n "s/^[0-9]*:\([^:]*,\)\?$1\(,[^:]*\)\?://p" "/proc/${2:-self}/cgroup")
    if [ -n "$path" ]; then echo "/sys/fs/cgroup/$1$path"; else echo "/sys/fs/cgroup$(sed -n 's/^0:://p' "/proc/${2:-self}/cgroup")"; fi
}

# Prints the first word of a control file of the controller $1, which is named $2 in version 1 and $3 in version 2.
cgroup_value() {
    cat "$(cgroup_dir "$1")/$2" "$(cgroup_dir "$1")/$3" 2>/dev/null | { read -r value _; echo "$value"; }
}

# Sets `share` to the share of a core that the caller may use, as in `20%`, or to `unlimited`.
cpu_share() {
    directory=${directory:-$(cgroup_dir cpu)}
    if [ -e "$directory/cpu.max" ]; then
        read -r quota period < "$directory/cpu.max"
    else
        read -r quota < "$directory/cpu.cfs_quota_us"
        read -r period < "$directory/cpu.cfs_period_us"
    fi
    case $quota in -1 | max | '') share=unlimited ;; *) share=$((100 * quota / period))% ;; esac
}

# Uses all the processor time that it can get, and prints its share of a core whenever that changes.
report_cpu_share() {
    while :; do
        cpu_share
        [ "$share" = "$reported" ] || echo "$share"
        reported=$share
    done
}
