//! Decides for each output of the golden run how it holds numbers, from `--output-type` or from its content.

use super::{NumberArrayLayout, NumericErrorSize, text};
use anyhow::{Context, Result, bail, ensure};
use models::{CliOptionError, OutputComparisonOptions, PathGlobs};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

const OPTION: &str = "--output-type";
/// The number of bytes at the start of a file from which its format is told.
const SAMPLE_BYTES: u64 = 8192;
/// The most files that a message names.
const MAX_NAMED_FILES: usize = 3;

/// The way in which an output holds its numbers.
#[derive(Clone, Copy, PartialEq)]
pub enum OutputNumberFormat {
    Text,
    Array(NumberArrayLayout),
    /// The output is binary, and nothing says what its bytes mean.
    Unknown,
}

impl OutputNumberFormat {
    /// Measures the errors of an output's numbers. Returns `None` if it differs from the golden one in more than those.
    pub fn measure(self, actual: &[u8], golden: &[u8]) -> Option<NumericErrorSize> {
        match self {
            Self::Text => text::measure(actual, golden),
            Self::Array(layout) => layout.measure_start(actual, golden).filter(|_| actual.len() == golden.len()),
            Self::Unknown => None,
        }
    }
}

/// The outputs to which `--tolerance` cannot apply.
pub struct ToleranceGap {
    /// The rest of a sentence that starts with the option's name.
    pub reason: String,
    /// Whether the option would have no effect at all for want of a type.
    pub is_refused: bool,
}

/// One value of `--output-type`.
struct OutputTypeRule {
    /// The value as the user wrote it.
    text: String,
    /// The files that the rule is for. Without a pattern, it is for each binary output that does not state its type.
    files: Option<PathGlobs>,
    format: OutputNumberFormat,
}

/// The number formats of the golden run's outputs.
pub struct OutputNumberFormats {
    rules: Vec<OutputTypeRule>,
    directory: PathBuf,
    /// The name and the format of each output that is not empty, by the path from which its content is read.
    outputs: BTreeMap<PathBuf, (String, OutputNumberFormat)>,
}

impl OutputTypeRule {
    fn parse(text: &str, directory: &Path) -> Result<Self> {
        let (pattern, name) = text.rsplit_once('=').map_or((None, text), |(pattern, name)| (Some(pattern), name));
        let format = match name.trim() {
            "text" => OutputNumberFormat::Text,
            name => OutputNumberFormat::Array(NumberArrayLayout::from_name(name).with_context(|| {
                let types = "f16, f32, f64, an integer type such as i32 or u8, or text, as in x.bin=f64";
                CliOptionError::sentence(OPTION, format!("knows no type {name}; give {types}"))
            })?),
        };
        let files = pattern.map(|pattern| PathGlobs::new(OPTION, &[pattern.trim().into()], directory)).transpose()?;
        Ok(Self { text: text.into(), files, format })
    }
}

impl OutputNumberFormats {
    /// Parses the values of `--output-type`. No output is known until [`identify`](Self::identify) is called.
    pub fn new(options: &OutputComparisonOptions, directory: &Path) -> Result<Self> {
        let rules = options.output_types.iter().map(|text| OutputTypeRule::parse(text, directory));
        Ok(Self { rules: rules.collect::<Result<_>>()?, directory: directory.into(), outputs: BTreeMap::new() })
    }

    /// Decides the format of the golden run's outputs, each given as its path in the sandbox and the path from which
    /// its content is read. Fails if a type that the user gave fits no output, or does not fit its output's size.
    pub fn identify<'a>(&mut self, outputs: impl Iterator<Item = (&'a Path, &'a Path)>) -> Result<()> {
        let mut is_used = vec![false; self.rules.len()];
        for (path, content) in outputs {
            let file = File::open(content)?;
            let length = file.metadata()?.len() as usize;
            let mut start = Vec::new();
            file.take(SAMPLE_BYTES).read_to_end(&mut start)?;
            let stated = match NumberArrayLayout::from_npy_header(&start) {
                Some(layout) => OutputNumberFormat::Array(layout),
                None if text::looks_like_text(&start) => OutputNumberFormat::Text,
                None => OutputNumberFormat::Unknown,
            };
            let names_file = |rule: &OutputTypeRule| rule.files.as_ref().is_some_and(|files| files.matches(path));
            let is_fallback = |rule: &OutputTypeRule| rule.files.is_none() && stated == OutputNumberFormat::Unknown;
            let rule = self.rules.iter().position(names_file).or(self.rules.iter().position(is_fallback));
            let name = path.strip_prefix(&self.directory).unwrap_or(path).display().to_string();
            let format = rule.map_or(stated, |rule| self.rules[rule].format);
            if let (Some(rule), OutputNumberFormat::Array(layout)) = (rule, format) {
                let fits = length.checked_sub(layout.header_size).is_some_and(|rest| rest % layout.element_size == 0);
                let reason = format!("{} does not fit {name}, which has {length} bytes", self.rules[rule].text);
                ensure!(fits, CliOptionError::sentence(OPTION, reason));
            }
            if let Some(rule) = rule {
                is_used[rule] = true;
            }
            if length > 0 {
                self.outputs.insert(content.into(), (name, format));
            }
        }
        if let Some((rule, _)) = self.rules.iter().zip(is_used).find(|(_, is_used)| !is_used) {
            let outputs = self.name_outputs(|_| true).unwrap_or("none".into());
            bail!(CliOptionError::sentence(
                OPTION,
                format!("{} applies to no output; give FILE=TYPE for one of the golden run's: {outputs}", rule.text)
            ));
        }
        Ok(())
    }

    /// Returns the format of the golden output whose content is read from this path.
    pub fn of(&self, golden: &Path) -> OutputNumberFormat {
        self.outputs.get(golden).map_or(OutputNumberFormat::Unknown, |&(_, format)| format)
    }

    /// Names a few of the outputs whose format is wanted, or returns `None` if there are none.
    fn name_outputs(&self, is_wanted: impl Fn(OutputNumberFormat) -> bool) -> Option<String> {
        let names: Vec<_> =
            self.outputs.values().filter(|(_, format)| is_wanted(*format)).map(|(name, _)| name.as_str()).collect();
        let (named, others) = names.split_at(names.len().min(MAX_NAMED_FILES));
        let rest = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
        (!named.is_empty()).then(|| named.join(", ") + &rest)
    }

    /// Says which outputs `--tolerance` cannot apply to, if there are any.
    pub fn tolerance_gap(&self) -> Result<Option<ToleranceGap>> {
        let mut has_numbers = false;
        for (content, (_, format)) in &self.outputs {
            has_numbers = has_numbers
                || match format {
                    OutputNumberFormat::Text => text::NUMBER_PATTERN.is_match(&std::fs::read(content)?),
                    OutputNumberFormat::Array(_) => true,
                    OutputNumberFormat::Unknown => false,
                };
        }
        Ok(match self.name_outputs(|format| format == OutputNumberFormat::Unknown) {
            Some(binary) => {
                let advice = format!("give its type, as in {OPTION} FILE=f64");
                let reason = format!("cannot apply to binary output of unknown type, as in {binary}; {advice}");
                Some(ToleranceGap { reason, is_refused: !has_numbers })
            }
            None if has_numbers => None,
            None => {
                Some(ToleranceGap { reason: "finds no number in the golden run's outputs".into(), is_refused: false })
            }
        })
    }
}
