//! The command that repeats a run.

use super::RunReport;

/// The last `program_words` are the program's, whatever they look like.
fn to_rerun_command(invocation: &str, program_words: usize, is_merged: bool) -> Option<String> {
    let words = shlex::split(invocation)?;
    let is_inject = words.get(1)? == "inject";
    let (options, program) = words.split_at(words.len().checked_sub(if is_inject { program_words } else { 0 })?);
    let (mut kept, mut options) = (Vec::new(), options.iter().map(String::as_str));
    while let Some(word) = options.next() {
        let (name, has_value) = word.split_once('=').map_or((word, false), |(name, _)| (name, true));
        match name {
            "--overwrite" => continue,
            "--out" => {}
            "--shard" if is_merged => {}
            // It changes the network, so it stays, but its file may have been in a temporary directory.
            "--control" => kept.extend([name, "control.json"]),
            _ => {
                kept.push(word);
                continue;
            }
        }
        options.by_ref().take(usize::from(!has_value)).for_each(drop);
    }
    shlex::try_join(kept.into_iter().chain(program.iter().map(String::as_str))).ok()
}

impl RunReport {
    /// It makes a new results file, and for merged shards the whole campaign.
    pub fn rerun_command(&self) -> Option<String> {
        let (typed, program) = (self.fact("invocation")?, shlex::Shlex::new(self.summary.text("command")));
        to_rerun_command(typed, program.count(), self.fact("shards").is_some()).or(Some(typed.into()))
    }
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
