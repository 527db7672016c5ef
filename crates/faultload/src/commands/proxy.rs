//! `faultload proxy`, which runs the fault proxy on its own, and takes Toxiproxy's command lines too.

use super::{CliExitStatus, print};
use anyhow::Result;
use clap::{ArgAction, Args, builder::BoolishValueParser};
use proxy::{ProxyApiServer, ProxyServerOptions, TOXIPROXY_VERSION};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

const COMMAND: &str = "proxy";
/// The names under which the executable is `faultload proxy`.
const TOXIPROXY_NAMES: [&str; 2] = ["toxiproxy", "toxiproxy-server"];
/// The options that may be written with one dash, as Go's programs take them.
const SINGLE_DASH_OPTIONS: [&str; 8] =
    ["host", "port", "config", "seed", "proxy-metrics", "runtime-metrics", "version", "help"];

/// Runs the fault proxy, with Toxiproxy's HTTP API
#[derive(Args)]
#[command(args_override_self = true, after_help = "Toxiproxy's flags work too, as in -host=0.0.0.0 -config FILE")]
pub struct ProxyArgs {
    /// The address that the API listens on. The API has no authentication
    #[arg(long, default_value = "localhost")]
    host: String,
    /// The API's port; 0 takes a free one
    #[arg(long, default_value_t = 8474)]
    port: u16,
    /// A file with a JSON array of the proxies to create at the start
    #[arg(long, value_name = "FILE")]
    config: Option<OsString>,
    /// The random seed for the toxics' toxicity, jitter, slices, shares and corruption
    #[arg(long, default_value_t = 1, allow_negative_numbers = true, value_parser = parse_seed)]
    seed: u64,
    /// Refuses a request with a field that would be ignored, instead of warning about it
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    toxiproxy: ToxiproxyOnlyArgs,
}

// The flags that exist only so that Toxiproxy's command lines work.
#[derive(Args)]
struct ToxiproxyOnlyArgs {
    #[arg(long, hide = true, action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = BoolishValueParser::new())]
    proxy_metrics: Option<bool>,
    #[arg(long, hide = true, action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = BoolishValueParser::new())]
    runtime_metrics: Option<bool>,
    #[arg(long = "version", hide = true)]
    prints_version: bool,
}

/// Parses a seed, which in Toxiproxy is signed.
fn parse_seed(text: &str) -> Result<u64, std::num::ParseIntError> {
    text.parse().or_else(|_| text.parse().map(i64::cast_unsigned))
}

/// Rewrites a command line that was meant for Toxiproxy as one of `faultload proxy`, and leaves any other as it is.
pub fn translate_toxiproxy_command(mut words: Vec<OsString>) -> Vec<OsString> {
    let program = words.first().and_then(|path| Path::new(path).file_name());
    if program.is_some_and(|program| TOXIPROXY_NAMES.iter().any(|name| program == *name)) {
        words.insert(1, COMMAND.into());
    }
    if words.get(1).is_some_and(|command| command == COMMAND) {
        for word in &mut words[2..] {
            let name =
                word.as_encoded_bytes().strip_prefix(b"-").and_then(|rest| rest.split(|&byte| byte == b'=').next());
            if SINGLE_DASH_OPTIONS.iter().any(|option| name == Some(option.as_bytes())) {
                *word = OsString::from_iter([&"-".into(), &*word].map(OsString::as_os_str));
            }
        }
    }
    words
}

impl ProxyArgs {
    pub fn run(self) -> Result<CliExitStatus> {
        if self.toxiproxy.prints_version {
            return print(format!("toxiproxy-server version {TOXIPROXY_VERSION}\n")).map(|()| CliExitStatus::Success);
        } else if self.toxiproxy.runtime_metrics == Some(true) {
            eprintln!("faultload: -runtime-metrics adds nothing to /metrics, since there is no Go runtime");
        }
        // In Toxiproxy, an empty host means every interface, and an empty path means no file.
        let config = self.config.filter(|path| !path.is_empty()).map(PathBuf::from);
        let server = ProxyApiServer::start(ProxyServerOptions {
            host: if self.host.is_empty() { "0.0.0.0" } else { &self.host },
            port: self.port,
            config: config.as_deref(),
            seed: self.seed,
            is_strict: self.strict,
        })?;
        let address = server.address()?;
        if !address.ip().is_loopback() {
            eprintln!("faultload: whoever can reach {address} can have the proxy connect to any other address");
        }
        print(format!("The API is at http://{address}\n"))?;
        server.serve().map(|()| CliExitStatus::Success)
    }
}
