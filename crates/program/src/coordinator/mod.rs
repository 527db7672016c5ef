//! The part of a program's campaign that stays outside the sandbox. It starts the workers, and implements the campaign
//! framework's back end on top of them.

mod backend;
mod doctor;
mod environment;
mod executable;
mod golden_run;
mod injector;
mod inputs;
mod locations;
mod manifest;
mod piped_input;
mod replay;
mod workers;

pub use backend::ProgramCampaignBackend;
pub use doctor::diagnose;
pub use executable::find_input;
pub use manifest::ProgramCampaignManifest;
pub use replay::{debug, replay};
