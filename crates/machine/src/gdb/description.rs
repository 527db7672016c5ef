//! Reads the XML target description in which a debug server lists a processor's architecture and registers.

use anyhow::{Context, Result, ensure};
use regex::Regex;
use std::sync::LazyLock;

const MAX_INCLUDE_DEPTH: u32 = 8;

/// Matches an XML comment, or the name, attributes and text of one of the elements that are of interest.
static XML_ELEMENT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?s)<!--.*?-->|<(reg|xi:include|architecture)(\s[^>]*)?>([^<]*)").expect("the pattern is valid")
});

/// One register of a machine's processor, as the debug server describes it.
#[derive(Clone)]
pub struct GdbRegisterDescription {
    /// The register's name in lower case.
    pub name: String,
    /// The number by which GDB's remote protocol refers to the register.
    pub number: u32,
    /// The register's width in bits.
    pub bits: u32,
}

/// The architecture and the registers of a machine's processor, as the debug server describes them.
#[derive(Clone, Default)]
pub struct ProcessorDescription {
    pub architecture: String,
    pub registers: Vec<GdbRegisterDescription>,
}

fn attribute<'a>(attributes: &'a str, name: &str) -> Option<&'a str> {
    let start =
        attributes.match_indices(&format!("{name}=")).find(|(at, _)| attributes[..*at].ends_with(char::is_whitespace));
    attributes[start?.0..].split(['"', '\'']).nth(1)
}

impl ProcessorDescription {
    /// Reads the target description. `fetch` returns the XML document with a given name from the debug server.
    pub fn read(fetch: &mut impl FnMut(&str) -> Result<String>) -> Result<Self> {
        let mut processor = Self::default();
        processor.include("target.xml", fetch, 0)?;
        processor.pc_register()?;
        Ok(processor)
    }

    fn include(&mut self, document: &str, fetch: &mut impl FnMut(&str) -> Result<String>, depth: u32) -> Result<()> {
        ensure!(depth < MAX_INCLUDE_DEPTH, "the description of the processor includes itself");
        for element in XML_ELEMENT.captures_iter(&fetch(document)?) {
            let [kind, attributes, text] = [1, 2, 3].map(|group| element.get(group).map_or("", |found| found.as_str()));
            let number = |name| attribute(attributes, name).and_then(|value| value.parse().ok());
            match kind {
                "architecture" => self.architecture = text.trim().into(),
                "xi:include" => self.include(attribute(attributes, "href").unwrap_or_default(), fetch, depth + 1)?,
                "reg" => self.registers.push(GdbRegisterDescription {
                    name: attribute(attributes, "name").unwrap_or_default().to_lowercase(),
                    number: number("regnum").unwrap_or(self.registers.last().map_or(0, |last| last.number + 1)),
                    bits: number("bitsize").unwrap_or(0),
                }),
                _ => {}
            }
        }
        Ok(())
    }

    pub fn find_register(&self, name: &str) -> Result<&GdbRegisterDescription> {
        self.registers.iter().find(|register| register.name.eq_ignore_ascii_case(name)).with_context(|| {
            let near = input::did_you_mean(name, self.registers.iter().map(|register| register.name.clone()));
            format!("the processor has no register {name}{}", near.map(|near| format!("; {near}")).unwrap_or_default())
        })
    }

    pub fn pc_register(&self) -> Result<&GdbRegisterDescription> {
        self.find_register("rip").or(self.find_register("eip")).or(self.find_register("pc"))
    }

    /// Returns the general-purpose registers, which on x86, Arm and RISC-V are those before the program counter.
    pub fn general_registers(&self) -> Vec<GdbRegisterDescription> {
        let pc_number = self.pc_register().map_or(0, |register| register.number);
        self.registers.iter().take_while(|register| register.number != pc_number).cloned().collect()
    }

    pub fn is_x86_64(&self) -> bool {
        self.architecture == "i386:x86-64"
    }

    pub fn is_arm(&self) -> bool {
        self.architecture.starts_with("arm")
    }

    /// Returns whether the processor is a Cortex-M, which executes only Thumb code.
    pub fn is_thumb(&self) -> bool {
        self.is_arm() && self.find_register("xpsr").is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn registers_are_numbered_on_through_included_documents_and_comments_hide_theirs() {
        let processor = ProcessorDescription::read(&mut |name| {
            Ok(match name {
                "target.xml" => "<architecture>arm</architecture><xi:include href='core.xml'/><reg bitsize='8' name='last'/>",
                _ => r#"<reg name="r0" bitsize="32"/><!-- <reg name="no"/> --><reg name="pc" bitsize="32"/><reg name="xPSR" regnum="25"/>"#,
            }
            .into())
        });
        let processor = processor.unwrap();
        let listed: Vec<_> =
            processor.registers.iter().map(|register| (&*register.name, register.number, register.bits)).collect();
        assert_eq!(listed, [("r0", 0, 32), ("pc", 1, 32), ("xpsr", 25, 0), ("last", 26, 8)]);
        assert!(processor.is_thumb() && processor.general_registers().len() == 1);
    }
}
