//! CORBA's GIOP 1.0 to 1.2, in both byte orders and with fragments.

use super::{Codec, Exchange, Failure, Frame, LARGEST, MOST_PENDING, Output, Stop, subject, understood};
use crate::way::{Way, Ways};
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::rc::Rc;

const HEADER: usize = 12;
const REQUEST: u8 = 0;
const REPLY: u8 = 1;
const CANCEL: u8 = 2;
const FRAGMENT: u8 = 7;
const MORE_FRAGMENTS: u8 = 2;
const NO_EXCEPTION: u32 = 0;
const SYSTEM_EXCEPTION: u32 = 2;
const COMPLETED_NO: u32 = 1;
const COMPLETED_MAYBE: u32 = 2;
/// The proxy's own requests are numbered from here, far from any client's.
const GHOST_IDS: u32 = 0x7000_0000;

const EXCEPTIONS: &str = "UNKNOWN BAD_PARAM NO_MEMORY IMP_LIMIT COMM_FAILURE INV_OBJREF NO_PERMISSION INTERNAL MARSHAL \
    INITIALIZE NO_IMPLEMENT BAD_TYPECODE BAD_OPERATION NO_RESOURCES NO_RESPONSE PERSIST_STORE BAD_INV_ORDER TRANSIENT \
    FREE_MEM INV_IDENT INV_FLAG INTF_REPOS BAD_CONTEXT OBJ_ADAPTER DATA_CONVERSION OBJECT_NOT_EXIST \
    TRANSACTION_REQUIRED TRANSACTION_ROLLEDBACK INVALID_TRANSACTION INV_POLICY CODESET_INCOMPATIBLE REBIND TIMEOUT \
    TRANSACTION_UNAVAILABLE TRANSACTION_MODE BAD_QOS";

pub fn is_exception(name: &str) -> bool {
    EXCEPTIONS.split(' ').any(|known| known.eq_ignore_ascii_case(name))
}

/// Reads CDR from a whole message.
struct Reader<'a> {
    message: &'a [u8],
    at: usize,
}

/// The header of a request or a reply.
#[derive(Default)]
struct Head {
    id: u32,
    id_at: usize,
    is_one_way: bool,
    /// How a request names its object.
    target: Range<usize>,
    operation: Range<usize>,
    body_at: usize,
}

fn is_modern(message: &[u8]) -> bool {
    message[5] >= 2
}

/// In the byte order of `message`.
fn encode(message: &[u8], number: u32) -> [u8; 4] {
    if message[6] & 1 == 1 { number.to_le_bytes() } else { number.to_be_bytes() }
}

impl Reader<'_> {
    fn skip(&mut self, length: usize) -> Option<Range<usize>> {
        self.at += length;
        Some(self.at - length..self.at).filter(|range| range.end <= self.message.len())
    }

    fn number(&mut self) -> Option<u32> {
        self.at = self.at.next_multiple_of(4);
        let bytes = *self.message[self.skip(4)?].first_chunk()?;
        Some(u32::from_be_bytes(encode(self.message, u32::from_be_bytes(bytes))))
    }

    fn octets(&mut self) -> Option<Range<usize>> {
        self.number().and_then(|length| self.skip(length as usize))
    }

    /// Service contexts and profiles are both lists of tagged octets.
    fn tagged_list(&mut self) -> Option<()> {
        (0..self.number()?).try_for_each(|_| self.number().and_then(|_| self.octets()).map(drop))
    }

    fn target(&mut self) -> Option<()> {
        let kind = if is_modern(self.message) { self.message[self.skip(2)?].iter().fold(0, |a, b| a | b) } else { 0 };
        match kind {
            0 => self.octets().map(drop),
            1 => self.number().and_then(|_| self.octets()).map(drop),
            _ => self.number().and_then(|_| self.octets()).and_then(|_| self.tagged_list()),
        }
    }
}

fn head(message: &[u8]) -> Option<Head> {
    let (mut reader, is_modern) = (Reader { message, at: HEADER }, is_modern(message));
    if !is_modern {
        reader.tagged_list()?;
    }
    let mut head = Head { id: reader.number()?, id_at: reader.at - 4, ..Default::default() };
    // A request's flags, or a reply's status.
    let flags = reader.skip(4)?.start;
    if message[7] == REQUEST {
        head.is_one_way = message[flags] & 1 == 0;
        head.target = reader.target().map(|()| flags + 4..reader.at)?;
        head.operation = reader.octets().filter(|name| !name.is_empty()).map(|name| name.start..name.end - 1)?;
    }
    let rest = match is_modern {
        true => reader.tagged_list().map(|()| reader.at.next_multiple_of(8)),
        false if message[7] == REQUEST => reader.octets().map(|principal| principal.end),
        false => Some(reader.at),
    };
    // The contexts may run on into a fragment.
    head.body_at = rest.unwrap_or(message.len()).min(message.len());
    Some(head)
}

/// Writes a message in the version and byte order of a model.
struct Writer(Vec<u8>);

impl Writer {
    fn begin(model: &[u8], kind: u8, id: u32) -> Self {
        let writer = Self([&model[..6], &[model[6] & 1, kind, 0, 0, 0, 0]].concat());
        if is_modern(model) { writer.number(id) } else { writer.number(0).number(id) }
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    fn number(mut self, number: u32) -> Self {
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        let bytes = encode(&self.0, number);
        self.raw(&bytes)
    }

    fn string(self, text: &str) -> Self {
        self.number(text.len() as u32 + 1).raw(text.as_bytes()).raw(&[0])
    }

    fn reply(model: &[u8], id: u32, status: u32) -> Self {
        let writer = Self::begin(model, REPLY, id).number(status);
        if is_modern(model) { writer.number(0) } else { writer }
    }

    fn end(mut self) -> Vec<u8> {
        let size = encode(&self.0, (self.0.len() - HEADER) as u32);
        self.0[8..HEADER].copy_from_slice(&size);
        self.0
    }
}

#[derive(Default)]
pub struct Giop {
    /// Messages that have fragments to come, by lane.
    fragmented: Ways<FxHashMap<u32, Rc<Exchange>>>,
    pending: FxHashMap<u32, Rc<Exchange>>,
    ghosts: u32,
}

/// Before 1.2 a fragment does not name its message, so nothing may come between them.
fn lane(message: &[u8], id: u32) -> u32 {
    if is_modern(message) { id.wrapping_add(1) } else { 0 }
}

impl Giop {
    /// Even, as a client's are on a connection that is used both ways.
    fn ghost_id(&self) -> u32 {
        GHOST_IDS + 2 * (self.ghosts % (1 << 24))
    }

    fn begin(&mut self, message: &[u8]) -> Result<Frame, Stop> {
        let head = head(message).ok_or(Stop::Unparsed)?;
        let exchange = if message[7] == REQUEST {
            let subject = subject(&message[head.operation], b"");
            Some(Rc::new(Exchange { subject, is_one_way: head.is_one_way, ..Default::default() }))
        } else {
            self.pending.remove(&head.id)
        };
        // Most of a body may be lengths and padding, but its last bytes are data, except for a string's final zero.
        let end = message.iter().rposition(|&byte| byte != 0).filter(|&last| last >= head.body_at);
        let payload = end.or(Some(message.len() - 1).filter(|&last| last >= head.body_at)).map(|last| last..last + 1);
        let (lane, payload) = (lane(message, head.id), payload.unwrap_or_default());
        Ok(Frame { exchange, is_first: true, lane, payload, ..Frame::housekeeping(message.len()) })
    }
}

impl Codec for Giop {
    fn read(&mut self, way: Way, input: &[u8]) -> Result<Frame, Stop> {
        understood(input.iter().zip(b"GIOP\x01").all(|(given, wanted)| given == wanted))?;
        let header = input.get(..HEADER).ok_or(Stop::Short)?;
        let size = Reader { message: header, at: 8 }.number().ok_or(Stop::Short)? as usize;
        understood(header[5] <= 2 && header[7] <= FRAGMENT && size < LARGEST)?;
        understood(self.pending.len() + self.fragmented[way].len() < MOST_PENDING)?;
        let message = input.get(..HEADER + size).ok_or(Stop::Short)?;
        let own_lane = Reader { message, at: HEADER }.number().map_or(0, |id| lane(message, id));
        let mut frame = Frame::housekeeping(message.len());
        match (way, message[7]) {
            (Way::In, REQUEST) | (Way::Out, REPLY) => frame = self.begin(message)?,
            (_, FRAGMENT) => {
                frame.exchange = self.fragmented[way].remove(&own_lane);
                frame.lane = if frame.exchange.is_some() { own_lane } else { 0 };
            }
            (Way::In, CANCEL) => frame.lane = own_lane,
            _ => {}
        }
        frame.is_last = message[6] & MORE_FRAGMENTS == 0;
        match &frame.exchange {
            Some(exchange) if !frame.is_last => drop(self.fragmented[way].insert(frame.lane, exchange.clone())),
            None if frame.is_first => frame.lane = 0,
            _ => {}
        }
        Ok(frame)
    }

    fn write(&mut self, way: Way, frame: &Frame, bytes: &[u8], output: &mut Output) {
        let start = output[way].len();
        output[way].extend(bytes);
        let Some(exchange) = frame.exchange.as_ref().filter(|_| way == Way::In) else { return };
        let head = frame.is_first.then(|| head(bytes)).flatten();
        if exchange.is_ghost {
            self.ghosts = self.ghosts.wrapping_add(frame.is_first.into());
            let id_at = head.as_ref().map(|head| head.id_at).or(is_modern(bytes).then_some(HEADER));
            if let Some(id) = id_at.and_then(|at| output[way].get_mut(start + at..start + at + 4)) {
                id.copy_from_slice(&encode(bytes, self.ghost_id()));
            }
        }
        if let Some(head) = head.filter(|head| !head.is_one_way) {
            self.pending.insert(if exchange.is_ghost { self.ghost_id() } else { head.id }, exchange.clone());
        }
    }

    fn fail(&mut self, _: Way, frame: &Frame, bytes: &[u8], failure: Failure, output: &mut Output) {
        let Some(head) = frame.is_first.then(|| head(bytes)).flatten() else { return };
        let name = format!("IDL:omg.org/CORBA/{}:1.0", failure.code.unwrap_or("TRANSIENT").to_ascii_uppercase());
        let completion = if failure.has_server_acted { COMPLETED_MAYBE } else { COMPLETED_NO };
        let reply = Writer::reply(bytes, head.id, SYSTEM_EXCEPTION).string(&name).number(0).number(completion);
        output[Way::Out].extend(reply.end());
    }

    fn invent(&mut self, way: Way, _: &Frame, bytes: &[u8], text: Option<&str>, output: &mut Output) {
        self.ghosts = self.ghosts.wrapping_add(1);
        let id = self.ghost_id();
        if way == Way::Out {
            return output[way].extend(Writer::reply(bytes, id, NO_EXCEPTION).end());
        }
        let target = &bytes[head(bytes).unwrap_or_default().target];
        let wants_reply = [if is_modern(bytes) { 3 } else { 1 }, 0, 0, 0];
        let request = Writer::begin(bytes, REQUEST, id).raw(&wants_reply).raw(target);
        output[way].extend(request.string(text.unwrap_or("faultload_bogus")).number(0).end());
        self.pending.insert(id, Exchange::invented());
    }
}
