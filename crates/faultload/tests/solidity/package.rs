//! The Debian package, with the completions and the man pages that it holds.

use crate::support::{Lab, assert_mentions, lacks};

#[test]
fn the_package_installs_works_outside_the_checkout_and_is_removed_whole() {
    if lacks("dpkg") {
        return;
    }
    let lab = Lab::new();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/package");
    let package = lab.run(&format!("'{script}' . ../bin/faultload")).succeeded().stdout;
    let depends = lab.run(&format!("dpkg-deb --field {} Depends", package.trim())).succeeded().stdout;
    assert!(depends.starts_with("libc6 (>= 2."), "{depends}");
    let dpkg = "PATH=$PATH:/usr/sbin dpkg --root=$PWD/root --log=log --force-depends,not-root,script-chrootless";
    let profile = lab.path("root/etc/apparmor.d/faultload");

    lab.run(&format!("mkdir -p root/var/lib/dpkg root/etc/apparmor.d/abi && {dpkg} -i {package}")).succeeded();
    assert!(!profile.is_symlink(), "AppArmor 3 cannot read the profile");
    lab.run(&format!("touch root/etc/apparmor.d/abi/4.0 && {dpkg} -i {package}")).succeeded();
    assert_mentions(&std::fs::read_to_string(&profile).unwrap(), &["/usr/bin/faultload", "userns,"]);

    lab.run("root/usr/bin/faultload init etcd && root/usr/bin/faultload inject -n 5 -- cat etcd/*").succeeded();
    let offered = |words: &str| {
        let ask = "COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _faultload faultload \"${COMP_WORDS[@]: -1}\"; echo ${COMPREPLY[@]}";
        let script = format!(". root/usr/share/bash-completion/completions/faultload; COMP_WORDS=({words}); {ask}");
        lab.run(&format!("bash -c '{script}'")).succeeded().stdout
    };
    assert_eq!(
        ["faultload inj", "faultload inject --mod", "faultload wor"].map(offered),
        ["inject\n", "--model\n", "\n"]
    );
    let pages = lab.run("cd root/usr/share/man/man1 && zcat faultload.1.gz faultload-inject.1.gz").succeeded().stdout;
    assert_mentions(&pages, &["faultload\\-replay(1)", "\\-\\-margin"]);

    lab.run(&format!("{dpkg} -r faultload")).succeeded();
    assert!(!profile.is_symlink() && !lab.path("root/usr/bin/faultload").exists());
}
