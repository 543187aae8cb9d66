//! The parts of ONNX's messages that Tenon reads, with their public field numbers.

use std::cell::Cell;
use std::ops::Deref;

use prost::bytes::{Buf, BufMut, Bytes};
use prost::encoding::{DecodeContext, WireType};
use prost::{DecodeError, Message};
use tenon_core::{Error, Result, supported};

/// Two bytes of a file can decode to two hundred, so their number is limited. A network of 500 layers has some 25,000.
const MAX_FIELDS: usize = 1 << 18;

thread_local!(static FIELDS: Cell<usize> = const { Cell::new(0) });

pub fn decode(file: Bytes) -> Result<Model> {
    FIELDS.set(0);
    let model = Counted::<Model>::decode(file);
    supported!(FIELDS.get() <= MAX_FIELDS, "it has over {MAX_FIELDS} fields, which is the limit");
    model.map(|model| model.0).map_err(|error| Error::Invalid(format!("it is cut, corrupt or not ONNX: {error}")))
}

/// A message whose fields count towards the limit, and are skipped past it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Counted<M, const NUMBERS: u32 = 0>(pub M);

impl<M, const NUMBERS: u32> Deref for Counted<M, NUMBERS> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.0
    }
}

/// `NUMBERS` has a bit for each field that is a packed list of 64-bit numbers. Each of its bytes counts.
impl<M: Message, const NUMBERS: u32> Message for Counted<M, NUMBERS> {
    fn merge_field(
        &mut self,
        tag: u32,
        wire_type: WireType,
        buffer: &mut impl Buf,
        context: DecodeContext,
    ) -> std::result::Result<(), DecodeError> {
        let is_list = wire_type == WireType::LengthDelimited && NUMBERS.checked_shr(tag).is_some_and(|it| it & 1 == 1);
        let fields = if is_list { prost::decode_length_delimiter(buffer.chunk())?.min(buffer.remaining()) } else { 0 };
        FIELDS.set(FIELDS.get().saturating_add(fields.max(1)));
        if FIELDS.get() > MAX_FIELDS {
            // Protobuf has no field 0, so this ends the decoding with an error.
            return <()>::decode([0u8].as_slice());
        }
        self.0.merge_field(tag, wire_type, buffer, context)
    }

    fn encode_raw(&self, buffer: &mut impl BufMut) {
        self.0.encode_raw(buffer);
    }

    fn encoded_len(&self) -> usize {
        self.0.encoded_len()
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct Model {
    #[prost(message, optional, tag = "7")]
    pub graph: Option<Counted<GraphProto>>,
    #[prost(message, repeated, tag = "8")]
    pub opset_import: Vec<Counted<OperatorSet>>,
}

#[derive(Clone, PartialEq, Message)]
pub struct OperatorSet {
    #[prost(string, tag = "1")]
    pub domain: String,
    #[prost(int64, tag = "2")]
    pub version: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct GraphProto {
    #[prost(message, repeated, tag = "1")]
    pub node: Vec<Counted<NodeProto>>,
    #[prost(message, repeated, tag = "5")]
    pub initializer: Vec<Counted<TensorProto, { 1 << 1 | 1 << 7 }>>,
    #[prost(message, repeated, tag = "11")]
    pub input: Vec<Counted<ValueInfo>>,
    #[prost(message, repeated, tag = "12")]
    pub output: Vec<Counted<ValueInfo>>,
}

#[derive(Clone, PartialEq, Message)]
pub struct NodeProto {
    #[prost(string, repeated, tag = "1")]
    pub input: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub output: Vec<String>,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, tag = "4")]
    pub op_type: String,
    #[prost(message, repeated, tag = "5")]
    pub attribute: Vec<Counted<Attribute, { 1 << 8 }>>,
    #[prost(string, tag = "7")]
    pub domain: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Attribute {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(float, tag = "2")]
    pub f: f32,
    #[prost(int64, tag = "3")]
    pub i: i64,
    #[prost(bytes = "bytes", tag = "4")]
    pub s: Bytes,
    #[prost(int64, repeated, tag = "8")]
    pub ints: Vec<i64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct TensorProto {
    #[prost(int64, repeated, tag = "1")]
    pub dims: Vec<i64>,
    #[prost(int32, tag = "2")]
    pub data_type: i32,
    #[prost(float, repeated, tag = "4")]
    pub float_data: Vec<f32>,
    #[prost(int32, repeated, tag = "5")]
    pub int32_data: Vec<i32>,
    #[prost(int64, repeated, tag = "7")]
    pub int64_data: Vec<i64>,
    #[prost(string, tag = "8")]
    pub name: String,
    #[prost(bytes = "bytes", tag = "9")]
    pub raw_data: Bytes,
    #[prost(double, repeated, tag = "10")]
    pub double_data: Vec<f64>,
    #[prost(int32, tag = "14")]
    pub data_location: i32,
}

pub const FLOAT: i32 = 1;
pub const INT64: i32 = 7;
pub const FLOAT16: i32 = 10;
pub const DOUBLE: i32 = 11;
pub const BFLOAT16: i32 = 16;

#[derive(Clone, PartialEq, Message)]
pub struct ValueInfo {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, optional, tag = "2")]
    pub r#type: Option<Type>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Type {
    #[prost(message, optional, tag = "1")]
    pub tensor_type: Option<TensorType>,
}

#[derive(Clone, PartialEq, Message)]
pub struct TensorType {
    #[prost(int32, tag = "1")]
    pub elem_type: i32,
    #[prost(message, optional, tag = "2")]
    pub shape: Option<Counted<Shape>>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Shape {
    #[prost(message, repeated, tag = "1")]
    pub dim: Vec<Dimension>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Dimension {
    #[prost(int64, tag = "1")]
    pub dim_value: i64,
}
