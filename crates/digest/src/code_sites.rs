//! A campaign's outcomes by the place in the program's code that was running when each fault was injected.

use super::injection_row::InjectionRow;
use super::name_map::{OrderedNameMap, get_or_insert_default};
use super::outcome_counts::OutcomeCounts;
use humanize::file_name;
use results::InjectionOutcome;
use std::collections::BTreeMap;

/// The outcomes of the faults at one place in the code. The place is a source line if the program has line
/// information, else a function if it has symbols, and else a single instruction.
#[derive(Default)]
pub struct CodeSiteOutcomes {
    /// The executable or library, or `None` for code that was generated at run time.
    pub object: Option<String>,
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<usize>,
    /// The instruction's address in hexadecimal, if the site has neither a function nor a file.
    pub address: Option<String>,
    /// The outcomes of all faults at this site.
    pub counts: OutcomeCounts,
    /// The outcomes of the faults at this site that were not injected into a call.
    pub counts_without_calls: OutcomeCounts,
    /// The harmful faults that were not injected into a call, each under its worst harm. The `findings` view groups
    /// those in calls.
    silent: SimilarFaults,
    damaging: SimilarFaults,
    leaking: SimilarFaults,
}

/// A group of faults at one place in the code that did the same kind of harm.
#[derive(Clone, Copy, Default)]
pub struct SimilarFaults {
    pub count: u64,
    /// The id of the first fault, which stands for the group.
    pub first_id: u64,
}

impl SimilarFaults {
    fn add(&mut self, id: u64) {
        if self.count == 0 {
            self.first_id = id;
        }
        self.count += 1;
    }
}

/// The outcomes of the faults in one function.
#[derive(Default)]
pub struct FunctionOutcomes {
    /// The function's symbol, or `None` for all of an object's code that has no symbols.
    pub function: Option<String>,
    pub counts: OutcomeCounts,
}

/// Every place in the code at which a campaign injected a fault, in the order of their first faults.
#[derive(Default)]
pub struct InjectedCodeSites {
    sites: OrderedNameMap<CodeSiteOutcomes>,
    /// The buffer in which each row's key is built, so that a row allocates nothing.
    key: String,
}

/// Names an executable or a library by its file name.
pub fn object_label(object: Option<&str>) -> &str {
    file_name(object.unwrap_or("generated code"))
}

/// Names a function together with its executable or library, as in `main (gzip)`.
pub fn function_label(function: Option<&str>, object: Option<&str>) -> String {
    format!("{} ({})", function.unwrap_or("code without symbols"), object_label(object))
}

impl InjectedCodeSites {
    /// Counts an injected fault at its site.
    pub fn add(&mut self, row: &InjectionRow) {
        use std::fmt::Write;
        let address = row.address.filter(|_| row.function.is_none() && row.file.is_none());
        self.key.clear();
        for part in [row.object, row.function, row.file, address] {
            self.key.extend([part.unwrap_or_default(), "\0"]);
        }
        write!(self.key, "{}", row.line.unwrap_or(0)).expect("writing to a string cannot fail");
        let site = get_or_insert_default(&mut self.sites, &self.key);
        if site.counts.total() == 0.0 {
            site.object = row.object.map(String::from);
            site.function = row.function.map(String::from);
            site.file = row.file.map(String::from);
            site.line = row.line;
            site.address = address.map(String::from);
        }
        site.counts.add(row.outcome);
        if row.call.is_some() {
            return;
        }
        site.counts_without_calls.add(row.outcome);
        if row.outcome == InjectionOutcome::Silent {
            site.silent.add(row.id);
        } else if row.damaged {
            site.damaging.add(row.id);
        } else if row.leaked {
            site.leaking.add(row.id);
        }
    }

    /// Returns the functions that had silent faults, by their labels. The one with the most comes first.
    pub fn silent_functions(&self) -> OrderedNameMap<FunctionOutcomes> {
        let mut functions = OrderedNameMap::<FunctionOutcomes>::default();
        for site in self.sites.values() {
            let label = function_label(site.function.as_deref(), site.object.as_deref());
            let entry = get_or_insert_default(&mut functions, &label);
            entry.function.clone_from(&site.function);
            entry.counts += site.counts;
        }
        functions.retain(|_, entry| entry.counts.silent > 0.0);
        functions.sort_by(|_, one, _, other| other.counts.silent.total_cmp(&one.counts.silent));
        functions
    }

    /// Returns the outcomes on each source line, by the path of the file and then by the line's number.
    pub fn by_source_line(&self) -> OrderedNameMap<BTreeMap<usize, OutcomeCounts>> {
        let mut files = OrderedNameMap::<BTreeMap<usize, OutcomeCounts>>::default();
        for site in self.sites.values() {
            if let (Some(path), Some(line)) = (&site.file, site.line) {
                *get_or_insert_default(&mut files, path).entry(line).or_default() += site.counts;
            }
        }
        files
    }

    /// Groups the faults that were not injected into calls by the `key` of their sites, skipping sites without a key.
    /// It returns the groups that had silent faults, ordered by how many and then by key.
    pub fn rank_by_silent_faults<'a, K: Ord>(
        &'a self,
        key: impl Fn(&'a CodeSiteOutcomes) -> Option<K>,
    ) -> Vec<(K, OutcomeCounts)> {
        let mut groups = BTreeMap::<K, OutcomeCounts>::new();
        for site in self.sites.values() {
            if let Some(key) = key(site) {
                *groups.entry(key).or_default() += site.counts_without_calls;
            }
        }
        let mut ranked: Vec<_> = groups.into_iter().filter(|(_, counts)| counts.silent > 0.0).collect();
        ranked.sort_by(|(_, one), (_, other)| other.silent.total_cmp(&one.silent));
        ranked
    }

    /// Returns the groups of harmful faults outside calls: the silent ones, then those that damaged a file, then those
    /// that leaked wrong output. Within each kind of harm, the largest group comes first.
    pub fn harmful_faults(&self) -> Vec<SimilarFaults> {
        let largest_first = |harm: fn(&CodeSiteOutcomes) -> SimilarFaults| {
            let mut groups: Vec<_> = self.sites.values().map(harm).filter(|group| group.count > 0).collect();
            groups.sort_by_key(|group| std::cmp::Reverse(group.count));
            groups
        };
        [largest_first(|site| site.silent), largest_first(|site| site.damaging), largest_first(|site| site.leaking)]
            .concat()
    }
}
