//! The Debian package, with the completions and the man pages that it holds.

use crate::support::{TestEnvironment, assert_contains_all, skip_without};

#[test]
fn the_package_installs_works_outside_the_checkout_and_is_removed_whole() {
    if skip_without("dpkg") {
        return;
    }
    let env = TestEnvironment::new();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/package");
    let package = env.run(&format!("'{script}' . ../bin/faultload")).assert_success().stdout;
    let depends = env.run(&format!("dpkg-deb --field {} Depends", package.trim())).assert_success().stdout;
    assert!(depends.starts_with("libc6 (>= 2."), "{depends}");
    let dpkg = "PATH=$PATH:/usr/sbin dpkg --root=$PWD/root --log=log --force-depends,not-root,script-chrootless";
    let profile = env.path("root/etc/apparmor.d/faultload");

    env.run(&format!("mkdir -p root/var/lib/dpkg root/etc/apparmor.d/abi && {dpkg} -i {package}")).assert_success();
    assert!(!profile.is_symlink(), "AppArmor 3 cannot read the profile");
    env.run(&format!("touch root/etc/apparmor.d/abi/4.0 && {dpkg} -i {package}")).assert_success();
    assert_contains_all(&std::fs::read_to_string(&profile).unwrap(), &["/usr/bin/faultload", "userns,"]);

    env.run("root/usr/bin/faultload init etcd && root/usr/bin/faultload inject -n 5 -- cat etcd/*").assert_success();
    let offered = |words: &str| {
        let ask = "COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _faultload faultload \"${COMP_WORDS[@]: -1}\"; echo ${COMPREPLY[@]}";
        let script = format!(". root/usr/share/bash-completion/completions/faultload; COMP_WORDS=({words}); {ask}");
        env.run(&format!("bash -c '{script}'")).assert_success().stdout
    };
    assert_eq!(
        ["faultload inj", "faultload inject --mod", "faultload wor"].map(offered),
        ["inject\n", "--model\n", "\n"]
    );
    let pages =
        env.run("cd root/usr/share/man/man1 && zcat faultload.1.gz faultload-inject.1.gz").assert_success().stdout;
    assert_contains_all(&pages, &["faultload\\-replay(1)", "\\-\\-margin"]);

    env.run(&format!("{dpkg} -r faultload")).assert_success();
    assert!(!profile.is_symlink() && !env.path("root/usr/bin/faultload").exists());
}
