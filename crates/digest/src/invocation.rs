//! Derives the command that repeats a run from the command line that started it.

/// Drops the options that name or replace the results file, and also `--shard` if the shards have been merged. The
/// last `program_words` words of an `inject` command are the target program's, and are kept whatever they look like.
pub fn to_rerun_command(invocation: &str, program_words: usize, is_merged: bool) -> Option<String> {
    let words = shlex::split(invocation)?;
    let is_inject = words.get(1)? == "inject";
    let (options, program) = words.split_at(words.len().checked_sub(if is_inject { program_words } else { 0 })?);
    let mut options = options.iter().map(String::as_str);
    let mut kept = Vec::new();
    while let Some(word) = options.next() {
        let (name, has_inline_value) = word.split_once('=').map_or((word, false), |(name, _)| (name, true));
        match name {
            "--overwrite" => continue,
            "--out" => {}
            "--shard" if is_merged => {}
            // `--control` changes the network, so it stays. Its file may have been in a temporary directory.
            "--control" => kept.extend([name, "control.json"]),
            _ => {
                kept.push(word);
                continue;
            }
        }
        if !has_inline_value {
            options.next();
        }
    }
    shlex::try_join(kept.into_iter().chain(program.iter().map(String::as_str))).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_spares_the_old_results_and_the_program_keeps_its_arguments() {
        let typed = "faultload inject --shard 1/4 --out=a.db --overwrite -n 9 sort --out 'b c'";
        assert_eq!(to_rerun_command(typed, 3, true).unwrap(), "faultload inject -n 9 sort --out 'b c'");
        assert_eq!(to_rerun_command(typed, 3, false).unwrap(), "faultload inject --shard 1/4 -n 9 sort --out 'b c'");
        let typed = "faultload run --out a.db --control=/tmp/x/c -- e.toml";
        assert_eq!(to_rerun_command(typed, 3, false).unwrap(), "faultload run --control control.json -- e.toml");
    }
}
