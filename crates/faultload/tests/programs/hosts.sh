# shellcheck shell=sh
# Makes as many hosts as its argument says, h1 and so on, each a network namespace with an sshd. It has to run in mount
# and network namespaces of its own, where the controller is 10.90.0.254, and leaves ssh's settings in ./config.
# With HOST_N set to a command such as `taskset 1`, that host's sshd runs under it.
set -e
mount -t tmpfs tmpfs /run
mkdir /run/sshd
ssh-keygen -q -t ed25519 -N '' -f key
ip link add switch type bridge
ip address add 10.90.0.254/24 dev switch
ip link set switch up
echo "* $(cat key.pub)" > known
printf 'IdentityFile "%s/key"\nUserKnownHostsFile "%s/known"\nKexAlgorithms curve25519-sha256\n' "$PWD" "$PWD" > config
cat > sshd.conf <<END
HostKey $PWD/key
AuthorizedKeysFile $PWD/key.pub
StrictModes no
PidFile none
PermitUserRC no
SetEnv HOME=$PWD TMPDIR=$PWD/tmp
END
mkdir -m 1777 tmp
for number in $(seq "$1"); do
    host=h$number
    ip netns add "$host"
    ip link add "$host" master switch up type veth peer eth0 netns "$host"
    printf 'link set lo up\nlink set eth0 up\naddress add 10.90.0.%s/24 dev eth0\n' "$number" | ip -n "$host" -batch -
    printf 'Host %s\nHostName 10.90.0.%s\n' "$host" "$number" >> config
    # shellcheck disable=SC2046 # It is a command with its arguments.
    $(printenv "HOST_$number") nsenter --net="/run/netns/$host" /usr/sbin/sshd -e -f "$PWD/sshd.conf"
done
